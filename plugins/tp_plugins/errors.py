"""Every error that tp-runtime raises."""


class TpRuntimeError(Exception):
    """The base of every error that tp-runtime raises."""


class ConfigError(TpRuntimeError):
    """An option is invalid, or this machine or cluster cannot honour it."""


class ModelError(TpRuntimeError):
    """A checkpoint is missing, damaged or not supported."""


class AdapterError(TpRuntimeError):
    """An adapter is damaged, does not fit the model or uses a feature that is not supported."""


class UnknownAdapterError(AdapterError):
    """No adapter has the given name."""


class RequestError(TpRuntimeError):
    """A prompt or its sampling parameters are invalid."""


class RankError(TpRuntimeError):
    """A rank died, hung or failed."""

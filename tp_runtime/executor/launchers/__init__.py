"""Launchers start the ranks' processes and watch them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from tp_plugins.all_reduce import MAX_RANKS
from tp_plugins.errors import ConfigError
from tp_runtime.executor.lifetime import wait_for_dropped
from tp_runtime.options import Options
from tp_workers.protocol.channel import Endpoint


class Launcher(Protocol):
    """Runs one tensor-parallel group."""

    device: str  # "cpu" or "cuda"
    host: str | None  # how other machines reach the driver, if a rank may be on one
    replaces_ranks: bool  # whether `start` may follow a failure

    def start(self, endpoint: Endpoint, died: Callable[[int, str], None], check: Callable[[], None]) -> None:
        """Start every rank. `died(rank, cause)` may be called from any thread, and `check` may raise to give up."""

    def check(self) -> None:
        """Raise a `RankError` with the cause, if no rank can ever start again."""

    def stop(self) -> None:
        """End the ranks, whatever they are doing."""

    def close(self) -> None:
        """Give back what the launcher holds."""


def join_mpi_job(launcher: str | None) -> int | None:
    """Under the mpi launcher, the number of ranks. There every process but the first serves in here, and then exits."""
    if launcher != "mpi":
        return None
    try:
        from tp_runtime.executor.launchers import mpi
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second where it finds no MPI library
        raise ConfigError(f"the mpi launcher needs an MPI library and tp-runtime's `mpi` extra: {error}") from error
    return mpi.join_mpi_job().size


def with_mpi_size(options: Options) -> Options:
    """The options, with the number of ranks that mpirun started if it did."""
    ranks = join_mpi_job(options.launcher)
    if ranks is None:
        return options
    if options.data_parallel_size > 1:
        raise ConfigError("the mpi launcher runs one group of ranks; data_parallel_size needs the ray launcher")
    if options.placement_group_bundle_indices is not None:
        raise ConfigError("placement_group_bundle_indices needs the ray launcher")
    if options.tensor_parallel_size not in (1, ranks):
        raise ConfigError(f"tensor_parallel_size is {options.tensor_parallel_size}, but mpirun started {ranks} ranks")
    return replace(options, tensor_parallel_size=ranks)


def make_launcher(options: Options, index: int = 0) -> Launcher:
    """For the data-parallel group of that index."""
    if options.all_reduce == "peer":
        _check_peer_options(options)
    wait_for_dropped()
    launcher = _new_launcher(options, index)
    if options.all_reduce == "peer" and launcher.device == "cpu":
        launcher.close()
        raise ConfigError("all_reduce='peer' needs GPUs, and there are none for the ranks")
    return launcher


def _check_peer_options(options: Options) -> None:
    causes = {
        "engine='cpu'": options.engine == "cpu",
        "fp8_route='overlapped'": options.fp8_route == "overlapped",  # its all-reduces run on a second stream
        f"a tensor_parallel_size above {MAX_RANKS}": options.tensor_parallel_size > MAX_RANKS,
    }
    if found := [cause for cause, applies in causes.items() if applies]:
        raise ConfigError(f"all_reduce='peer' cannot be combined with {' or '.join(found)}")


def _new_launcher(options: Options, index: int) -> Launcher:
    if options.launcher == "mpi":
        from tp_runtime.executor.launchers.mpi import MpiLauncher

        return MpiLauncher(options)
    from tp_runtime.executor.launchers.ray_actors import RayLauncher

    return RayLauncher(options, index)

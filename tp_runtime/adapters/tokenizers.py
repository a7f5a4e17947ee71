"""What an adapter was saved with beside its weights: a tokenizer, end tokens and a chat template."""

from __future__ import annotations

import functools
import tempfile
import threading
import weakref
from pathlib import Path

import msgspec

from tp_plugins.errors import AdapterError
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.checkpoints.files import read_json
from tp_runtime.logger import log
from tp_runtime.tokenizer import Tokenizer
from tp_runtime.tokenizer.files import TokenizerFiles

GENERATION_CONFIG = "generation_config.json"


class AdapterTokenizers:
    """Most adapters carry a copy of the model's tokenizer, so equal ones are shared. Safe to call from any thread.

    Equal files cost no parse, nor does the model's tokenizer as this transformers saves it. Files that say the same in
    yet other bytes cost one, and the result is dropped.
    """

    def __init__(self, base: Tokenizer) -> None:
        self._base = base
        self._by_files = weakref.WeakValueDictionary({base.files_digest: base})
        self._parsing = threading.Lock()

    def attach(self, version: AdapterVersion, folder: Path) -> None:
        files = TokenizerFiles.read(folder)
        if files.settings and not files.vocabulary:
            files = files.over(TokenizerFiles.read(self._base.folder))
        elif files.vocabulary and not files.settings:  # or a template would find no bos_token or eos_token
            files = files.with_special_tokens(self._base.special_tokens)
        version.chat_template, version.tool_template = files.chat_template, files.tool_template
        version.tokenizer = self._shared(files) if files.vocabulary else None
        version.eos_ids = (*_read_eos_ids(folder), *(version.tokenizer.eos_ids if version.tokenizer else ()))

    def _shared(self, files: TokenizerFiles) -> Tokenizer:
        digest = files.digest()
        if tokenizer := self._by_files.get(digest):
            return tokenizer
        with self._parsing:
            self._by_files[self._saved_base_digest] = self._base
            if not (tokenizer := self._by_files.get(digest)):
                new = Tokenizer(files.folder, files)
                equal = (held for held in self._by_files.values() if held.parsed_digest == new.parsed_digest)
                tokenizer = self._by_files[digest] = next(equal, new)
            return tokenizer

    @functools.cached_property
    def _saved_base_digest(self) -> bytes:
        """Of the copy that a trainer would save, which is seldom the model's files byte for byte."""
        if self._base.present:
            try:
                with tempfile.TemporaryDirectory(prefix="tp-runtime-tokenizer-") as copy:
                    self._base.require("saving").save_pretrained(copy)
                    return TokenizerFiles.read(Path(copy)).digest()
            except Exception as error:  # the tokenizers library raises plain exceptions
                log.warning("The model's tokenizer cannot be saved, so adapters' copies will be parsed: %s", error)
        return self._base.files_digest


def _read_eos_ids(folder: Path) -> list[int]:
    path = folder / GENERATION_CONFIG
    saved = read_json(path, AdapterError).get("eos_token_id") if path.is_file() else None
    try:
        return (
            [] if saved is None else msgspec.convert(saved if type(saved) is list else [saved], list[int], strict=False)
        )
    except msgspec.ValidationError:
        raise AdapterError(f"{path}: eos_token_id must be a token id or a list of them, not {saved!r:.80}") from None

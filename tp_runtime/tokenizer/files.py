"""The files that a model's or an adapter's tokenizer was saved in."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.files import read_json

_CONFIG, _SPECIAL_TOKENS, _TEMPLATE = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
_PROCESSOR_TEMPLATE, _TOOL_TEMPLATE = "chat_template.json", "additional_chat_templates/tool_use.jinja"
_SETTINGS = (_CONFIG, _SPECIAL_TOKENS, "added_tokens.json")
_FAST = ("tokenizer.json", "tokenizer.*.json")  # transformers prefers these to the slow layouts
_SLOW = ("tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json")
_MERGES = "merges.txt"
TOKENIZER_FILES = (*_FAST, *_SLOW, _MERGES, *_SETTINGS, _TEMPLATE)
OTHER_TEMPLATE_FILES = (_PROCESSOR_TEMPLATE, _TOOL_TEMPLATE)

# Settings that differ from one trainer's copy to the next, and have no effect on a single, untruncated text.
_UNUSED = frozenset({
    "is_local", "local_files_only", "max_length", "model_max_length", "name_or_path", "pad_to_multiple_of",
    "pad_token_type_id", "padding_side", "stride", "truncation_side", "truncation_strategy",
})  # fmt: skip
_MAX_TEMPLATE_BYTES = 1 << 20
_MAX_FILE_BYTES = 100 << 20


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    """Their contents, read once, so that what is parsed is what was digested. Both dicts are by file name."""

    folder: Path
    vocabulary: dict[str, bytes]
    settings: dict[str, dict[str, Any]]  # without the chat template
    chat_template: str | None
    tool_template: str | None = None  # used in its place for a chat with tools

    @classmethod
    def read(cls, folder: Path) -> TokenizerFiles:
        paths = _find(folder, *_FAST) or ((slow := _find(folder, *_SLOW)) and slow + _find(folder, _MERGES))
        settings = {path.name: read_json(path, ModelError) for path in _find(folder, *_SETTINGS)}
        config = settings.get(_CONFIG, {})
        templates = _named_templates(config.pop("chat_template", None))
        for path in _find(folder, _PROCESSOR_TEMPLATE):
            templates = templates or _named_templates(read_json(path, ModelError).get("chat_template"))
        for name, file in (("default", _TEMPLATE), ("tool_use", _TOOL_TEMPLATE)):
            for path in _find(folder, file):
                templates[name] = _decode(path, _read(path, _MAX_TEMPLATE_BYTES))
        templates = {name: sys.intern(one) for name, one in templates.items() if isinstance(one, str) and one.strip()}
        settings[_CONFIG] = {name: value for name, value in config.items() if name not in _UNUSED}
        return cls(
            folder,
            vocabulary={path.name: _read(path) for path in paths},
            settings={name: fields for name, fields in settings.items() if fields},
            chat_template=templates.get("default"),
            tool_template=templates.get("tool_use"),
        )

    def over(self, base: TokenizerFiles) -> TokenizerFiles:
        """These settings, which were saved without a vocabulary, in place of those that `base` has."""
        settings = {name: base.settings.get(name, {}) | self.settings.get(name, {}) for name in _SETTINGS}
        own = self.settings.get(_CONFIG, {}) | self.settings.get(_SPECIAL_TOKENS, {})
        for role, token in own.items():
            if role.endswith("_token"):  # transformers may take it from either file
                spelling = token.get("content") if isinstance(token, dict) else token
                settings[_CONFIG][role] = settings[_SPECIAL_TOKENS][role] = spelling
        return TokenizerFiles(base.folder, base.vocabulary, settings, self.chat_template, self.tool_template)

    def with_special_tokens(self, by_role: dict[str, str]) -> TokenizerFiles:
        """This vocabulary, which was saved without settings."""
        return dataclasses.replace(self, settings={_CONFIG: by_role})

    def digest(self) -> bytes:
        """Of all but the chat templates."""
        vocabulary = {name: hashlib.sha256(data).hexdigest() for name, data in self.vocabulary.items()}
        return hashlib.sha256(json.dumps([vocabulary, self.settings], sort_keys=True).encode()).digest()

    def parse(self) -> Any:
        """Transformers' tokenizer. It reads only folders, and only plain UTF-8, so it is given a clean copy."""
        from transformers import AutoTokenizer

        files = {}
        for path in _find(self.folder, "config.json"):  # it may decide the class; an id such as 2.0 would be refused
            saved = read_json(path, ModelError)
            config = {name: value for name, value in saved.items() if not name.endswith("_token_id")}
            files[path.name] = json.dumps(config).encode()
        files |= self.vocabulary | {name: json.dumps(fields).encode() for name, fields in self.settings.items()}
        with tempfile.TemporaryDirectory(prefix="tp-runtime-tokenizer-") as copy:
            try:
                for name, data in files.items():
                    clean = data if name.endswith(".model") else _decode(Path(name), data).encode()
                    Path(copy, name).write_bytes(clean)
                # mistral-common's own tokenizer, which transformers prefers if it is installed, takes no template.
                tokenizer = AutoTokenizer.from_pretrained(copy, trust_remote_code=False, mistral_format=False)
                tokenizer.encode("")  # the first call changes settings, which is not safe beside other threads
            except Exception as error:  # the tokenizers library raises plain exceptions
                cause = str(error).replace(copy, str(self.folder))
                if "tokenizer.model" in files:  # transformers reports only its second attempt, as a tiktoken file
                    cause = f"tokenizer.model is damaged, or the sentencepiece package is missing ({cause})"
                raise ModelError(f"cannot load the tokenizer in {self.folder}: {cause}") from error
        return tokenizer


def _find(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _read(path: Path, limit: int = _MAX_FILE_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise ModelError(f"{path} is larger than {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _decode(path: Path, data: bytes) -> str:
    """Line ends may stay as they are: Jinja and the tokenizers library take CRLF for LF."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8: {error}") from None


def _named_templates(saved: Any) -> dict[str, Any]:
    """tokenizer_config.json holds one template, or several with names."""
    if isinstance(saved, list):
        return {str(entry.get("name")): entry.get("template") for entry in saved if isinstance(entry, dict)}
    return saved if isinstance(saved, dict) else {"default": saved} if saved else {}

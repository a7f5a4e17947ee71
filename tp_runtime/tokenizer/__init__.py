"""Between text and token ids."""

from __future__ import annotations

import codecs
import copy
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tp_plugins.errors import RequestError
from tp_runtime.tokenizer.files import TokenizerFiles
from tp_runtime.tokenizer.sandbox import render_template

Conversation = Sequence[Mapping[str, Any]]
Utf8Decoder = functools.partial(codecs.getincrementaldecoder("utf-8"), errors="replace")

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's spelling of a byte
# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class Tokenizer:
    """A model's or an adapter's tokenizer. Without one, prompts must be token ids and completions have no text."""

    def __init__(self, folder: Path, files: TokenizerFiles | None = None) -> None:
        files = files or TokenizerFiles.read(folder)
        self.folder, self.chat_template, self.files_digest = folder, files.chat_template, files.digest()
        self.tool_template = files.tool_template
        self._inner: Any = files.parse() if files.vocabulary else None
        self._bytes: dict[int, bytes] = {}

    @property
    def present(self) -> bool:
        return self._inner is not None

    @property
    def eos_ids(self) -> set[int]:
        return {self._inner.eos_token_id} - {None} if self.present else set()

    @property
    def special_tokens(self) -> dict[str, str]:
        """By role, such as `eos_token`. A chat template has them as variables."""
        return self._inner.special_tokens_map if self.present else {}

    @property
    def response_template(self) -> Any:
        """How transformers is to parse its replies, if it says."""
        return getattr(self._inner, "response_template", None)

    @functools.cached_property
    def parsed_digest(self) -> bytes:
        """Equal for tokenizers that behave alike, however their files were written."""
        inner = self._inner
        if not (self.present and inner.is_fast):
            return self.files_digest
        settings = sorted(self.special_tokens.items()), inner.split_special_tokens, json.dumps(self.response_template)
        return hashlib.sha256(f"{settings!a} {inner.backend_tokenizer.to_str()}".encode()).digest()

    def require(self, purpose: str) -> Any:
        if not self.present:
            raise RequestError(f"{self.folder} has no tokenizer, which is needed for {purpose}")
        return self._inner

    def copy(self, chat_template: str | None, tool_template: str | None) -> Any:
        """Transformers' tokenizer, for a user, who may change it."""
        inner = copy.deepcopy(self.require("get_tokenizer"))
        inner.chat_template = {"default": chat_template, "tool_use": tool_template} if tool_template else chat_template
        return inner

    def encode(self, text: str, special: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None
        return self.require("text prompts").encode(text, add_special_tokens=special, verbose=False)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        if not self.present:
            return ""
        return self._inner.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character. A special token adds nothing."""
        if (data := self._bytes.get(token)) is None:
            data = self._bytes[token] = self._spell(token)
        return data

    def special_spelling(self, token: int) -> str:
        """How a prompt or a stop string writes a special token. It is empty for any other."""
        return "" if self.token_bytes(token) else self.decode([token], special=True)

    def control_token_id(self, spelling: str) -> int | None:
        """Of a token that a grammar can name only by its id: a special one, or an added one such as `<think>`."""
        token = self._added_ids.get(spelling)
        return token if token is not None and (re.fullmatch("<.*>", spelling) or not self.token_bytes(token)) else None

    def offsets(self, text: str) -> list[int] | None:
        """The character at which each token of `encode(text)` starts, if this kind of tokenizer can tell."""
        if not self._inner.is_fast:
            return None
        starts, covered = [], 0
        for start, end in self._inner(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]:
            # A span may leave out the token's leading spaces, and one that the tokenizer added, as BOS, is (0, 0).
            starts.append(covered if not end or text[covered:start].isspace() else start)
            covered = max(covered, end)
        return starts

    def render(
        self, conversation: Conversation, template: str, variables: Mapping[str, Any] | None = None, **arguments: Any
    ) -> str:
        """By default the prompt for the assistant's next turn. `arguments` are those of `apply_chat_template`."""
        inner = self.require("chat")
        for name in variables or ():
            if name in inspect.signature(inner.apply_chat_template).parameters:
                raise RequestError(f"{name} is not a variable that a request may give to the chat template")
        given = {"add_generation_prompt": True, **(variables or {}), **arguments}
        return render_template(inner, template, conversation, **given)

    @functools.cached_property
    def _added_ids(self) -> dict[str, int]:
        return self._inner.get_added_vocab() if self.present else {}

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """An ordinary token and the length of its text. Tokenizers drop a space at the start, but not after this."""
        for token in range(len(self._inner) if self.present else 0):
            if (text := self.decode([token])).isascii() and text.isalnum():
                return [token], len(text)
        return [], 0

    def _spell(self, token: int) -> bytes:
        anchor, length = self._anchor
        text = self.decode([*anchor, token])[length:]
        if "\ufffd" in text:
            piece = self._inner.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

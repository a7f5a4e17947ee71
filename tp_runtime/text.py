"""Between text and token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tp_plugins.errors import ModelError, RequestError

Conversation = Sequence[Mapping[str, Any]]
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CONTEXT = 4  # tokens decoded with the new ones, since a token's text can depend on those before it


class Tokenizer:
    """The model's tokenizer. Without one, prompts must be token ids and answers have no text."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._inner: Any = None
        if any((folder / name).exists() for name in _FILES):
            from transformers import AutoTokenizer

            try:
                self._inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # the tokenizers library raises plain exceptions
                raise ModelError(f"cannot load the tokenizer in {folder}: {error}") from error

    @property
    def present(self) -> bool:
        return self._inner is not None

    @property
    def eos_ids(self) -> set[int]:
        return {self._inner.eos_token_id} - {None} if self.present else set()

    def require(self, purpose: str) -> Any:
        if not self.present:
            raise RequestError(f"{self._folder} has no tokenizer, which is needed for {purpose}")
        return self._inner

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

    def render(self, conversation: Conversation, template: str | None = None) -> str:
        """The prompt for the assistant's next turn. Transformers renders templates in Jinja's sandbox."""
        inner = self.require("chat")
        if not (template or inner.chat_template):
            raise RequestError(f"{self._folder} has no chat template")
        well_formed = isinstance(conversation, Sequence) and all(
            isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
            for turn in conversation
        )
        if not conversation or not well_formed:
            raise RequestError("a conversation is a list of one or more messages, each with a role and content string")
        try:
            return inner.apply_chat_template(
                list(conversation), chat_template=template, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            raise RequestError(f"the chat template refused the conversation: {error}") from error


class TextStream:
    """Decodes token by token. It holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._ids = list(prompt[-_CONTEXT:])
        self._seen = len(self._ids)  # of `_ids`, those whose text has been taken
        self._before = tokenizer.decode(self._ids)
        if self._before.endswith("\ufffd"):  # the prompt ends inside a character
            self._ids, self._seen, self._before = [], 0, ""
        self._held = ""
        self.stopped = False

    def push(self, ids: Sequence[int], last: bool) -> str:
        """The text that is now certain."""
        self._ids += ids
        whole = self._tokenizer.decode(self._ids)
        if not last and (whole.endswith("\ufffd") or len(whole) <= len(self._before)):
            return self._release(whole[len(self._before) :].rstrip("\ufffd"))
        text, self._held = self._held + whole[len(self._before) :], ""
        self._ids = self._ids[self._seen :]
        self._seen, self._before = len(self._ids), self._tokenizer.decode(self._ids)
        if (cut := self._first_stop(text)) is not None:
            self.stopped = True
            return text[:cut]
        keep = 0 if last else max((_overlap(text, stop) for stop in self._stops), default=0)
        self._held = text[len(text) - keep :]
        return text[: len(text) - keep]

    def _release(self, unsettled: str) -> str:
        """Nothing, unless a stop string ends before the half character."""
        cut = self._first_stop(self._held + unsettled)
        self.stopped = cut is not None
        return (self._held + unsettled)[: cut or 0]

    def _first_stop(self, text: str) -> int | None:
        return min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that begins `stop`."""
    return next((size for size in range(min(len(text), len(stop) - 1), 0, -1) if text.endswith(stop[:size])), 0)

"""Streamed decoding against transformers' decoding of the whole, with no ranks."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import SMOL, byte_tokenizer
from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.files import find_folder
from tp_runtime.frontend.detokenizer import IncrementalDetokenizer
from tp_runtime.tokenizer import Tokenizer

TEXT = st.lists(st.sampled_from([*"ab \n.'é☃𝄞語\ufffd", " the", "the", "  "]), max_size=20).map("".join)
seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def sentencepiece_tokenizer():
    """Llama 2's kind: a mark for a space, one of them put before the text, and bytes for unknown characters."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁"), ("▁", "é")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thea.é", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", "smollm2"])
def pair(request, tmp_path_factory):
    """Our tokenizer and transformers', from the same files."""
    if request.param == "smollm2":
        folder = find_folder(SMOL, ["tokenizer*", "config.json"], ModelError, commit_of="config.json")
    else:
        folder = tmp_path_factory.mktemp("tokenizer")
        (byte_tokenizer() if request.param == "bytes" else sentencepiece_tokenizer()).save_pretrained(folder)
    return Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


def decoded(theirs, ids):
    return theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def streamed(ours, prompt, ids, stops=()):
    stream, parts = IncrementalDetokenizer(ours, prompt, stops), []
    for count, token in enumerate(ids, 1):
        parts.append(stream.push([token], count == len(ids)))
        if stream.stopped:
            break
    return parts, stream.stopped


@seeded
@given(before=TEXT, after=TEXT)
def test_the_parts_continue_the_prompt_and_never_split_a_character(pair, before, after):
    ours, theirs = pair
    prompt, ids = [theirs.eos_token_id, *theirs.encode(before)], theirs.encode(after, add_special_tokens=False)
    parts, _ = streamed(ours, prompt, ids)
    assert decoded(theirs, prompt) + "".join(parts) == decoded(theirs, prompt + ids)
    assert "".join(parts).count("\ufffd") == after.count("\ufffd")


@seeded
@given(data=st.data())
def test_any_tokens_at_all_add_up_to_the_whole(pair, data):
    ours, theirs = pair
    ids = data.draw(st.lists(st.integers(0, 320) | st.integers(0, len(theirs) + 9), max_size=30))
    prompt = theirs.encode("a")
    text = "".join(streamed(ours, prompt, ids)[0])
    assert text == IncrementalDetokenizer(ours, prompt, ()).push(ids, True)
    whole = decoded(theirs, prompt + ids)
    if "\ufffd" not in whole or not isinstance(theirs, transformers.LlamaTokenizer):
        assert "a" + text == whole  # SentencePiece's own decoder discards the valid bytes around an invalid one


@seeded
@given(text=TEXT, stops=st.lists(TEXT.filter(bool).map(lambda text: text[:3]), min_size=1, max_size=3))
def test_a_stream_ends_just_before_a_stop_string_and_shows_none_of_it(pair, text, stops):
    ours, theirs = pair
    prompt, ids = theirs.encode("a"), theirs.encode(text, add_special_tokens=False)
    plain, _ = streamed(ours, prompt, ids)
    parts, stopped = streamed(ours, prompt, ids, stops)
    so_far = ["".join(plain[:count]) for count in range(len(ids) + 1)]
    seen = next((prefix for prefix in so_far if any(stop in prefix for stop in stops)), None)
    assert stopped == (seen is not None)
    assert "".join(parts) == (seen[: min(seen.find(stop) for stop in stops if stop in seen)] if seen else so_far[-1])


def test_text_is_held_back_only_while_it_may_begin_a_stop_string(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    ours = Tokenizer(tmp_path)
    assert streamed(ours, [1], ours.encode("xaaacab"), ["aab"]) == (["x", "", "", "a", "aac", "", "ab"], False)

"""A model's tokenizer in each layout that transformers reads, with no ranks."""

import base64
import io
import json

import pytest
import sentencepiece
import transformers

from tests.support.models import byte_tokenizer
from tp_runtime import ModelError
from tp_runtime.tokenizer import Tokenizer

TEXT = "the cat, thé end\n"
CHAT = [{"role": "user", "content": "a\r\nb"}]
TEMPLATE = "{% for m in messages %}\n{{ m.content + '\n' }}{{ eos_token }}\n{% endfor %}\nassistant:\n"


def write_config(folder, model_type="llama", **tokenizer_config):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if tokenizer_config:
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


def write_tekken(folder):
    vocabulary = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    special = [
        {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    config = dict(pattern=r"\S+|\s+", default_vocab_size=259, default_num_special_tokens=3, version="v3")
    (folder / "tekken.json").write_text(json.dumps(dict(config=config, vocab=vocabulary, special_tokens=special)))


def chat_ids(tokenizer):
    return tokenizer.encode(tokenizer.render(CHAT, tokenizer.chat_template), special=False)


@pytest.mark.parametrize("encoding, newline", [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_files_as_editors_save_them_give_the_ids_of_clean_ones(tmp_path, encoding, newline):
    theirs = byte_tokenizer()
    theirs.chat_template = TEMPLATE
    theirs.save_pretrained(tmp_path)
    write_config(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding, newline=newline)
    assert chat_ids(Tokenizer(tmp_path)) == theirs.apply_chat_template(CHAT, return_dict=False)


def test_a_vocabulary_and_merges_with_a_bom_and_crlf(tmp_path):
    vocabulary = {token: index for index, token in enumerate([*"theĠ", "th", "the", "<|endoftext|>"])}
    merges = [("t", "h"), ("th", "e")]
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary), "utf-8-sig")
    (tmp_path / "merges.txt").write_text("#version: 0.2\nt h\nth e\n", "utf-8-sig", newline="\r\n")
    write_config(tmp_path, tokenizer_class="GPT2Tokenizer")
    assert Tokenizer(tmp_path).encode("the th") == transformers.GPT2Tokenizer(vocabulary, merges).encode("the th")


def test_the_default_among_named_templates(tmp_path):
    theirs = byte_tokenizer()
    theirs.chat_template = {"tool_use": "tools", "default": TEMPLATE}
    for name, jinja_files in [("in-config", False), ("in-files", True)]:
        theirs.save_pretrained(tmp_path / name, save_jinja_files=jinja_files)
        assert chat_ids(Tokenizer(tmp_path / name)) == theirs.apply_chat_template(CHAT, return_dict=False)
        assert Tokenizer(tmp_path / name).tool_template == "tools"


def test_a_processors_template_is_the_last_choice(tmp_path):
    theirs = byte_tokenizer()
    theirs.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}), "utf-8-sig")
    assert Tokenizer(tmp_path).chat_template == theirs.chat_template
    (tmp_path / "chat_template.jinja").unlink()
    assert Tokenizer(tmp_path).chat_template == TEMPLATE


def test_a_lone_sentencepiece_model(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 9), model_writer=model, model_type="bpe", vocab_size=280, byte_fallback=True,
        normalization_rule_name="identity", minloglevel=2,
    )  # fmt: skip
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    write_config(tmp_path, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert Tokenizer(tmp_path).encode(TEXT) == theirs.encode(TEXT, add_bos=True)


def test_a_byte_level_tokenizer_that_calls_itself_llamas(tmp_path):
    """As DeepSeek-R1-Distill-Llama's does."""
    byte_tokenizer().save_pretrained(tmp_path)
    write_config(tmp_path, tokenizer_class="LlamaTokenizerFast", eos_token="</s>")
    ours = Tokenizer(tmp_path)
    assert ours.encode(TEXT) == byte_tokenizer().backend_tokenizer.encode(TEXT).ids
    assert ours.decode(ours.encode(TEXT)) == TEXT


@pytest.mark.parametrize("alone", [True, False])
def test_tekken_json_leaves_the_chat_template_in_use(tmp_path, alone):
    if not alone:
        byte_tokenizer().save_pretrained(tmp_path)
    write_tekken(tmp_path)
    write_config(tmp_path, "mistral", tokenizer_class="LlamaTokenizerFast", eos_token="</s>")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, mistral_format=False)
    assert chat_ids(Tokenizer(tmp_path)) == theirs.apply_chat_template(CHAT, return_dict=False) != []


@pytest.mark.parametrize(
    "name, data, words",
    [
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "cannot load the tokenizer in {}"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "tokenizer.model is damaged"),
        ("tokenizer_config.json", b"{", "{}/tokenizer_config.json is not valid JSON"),
        ("chat_template.jinja", b"caf\xe9", "{}/chat_template.jinja is not UTF-8"),
        ("chat_template.jinja", b"x" * (1 << 20) + b"x", "larger than 1 MiB"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_named(tmp_path, name, data, words):
    write_config(tmp_path)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelError, match=words.format(tmp_path)):
        Tokenizer(tmp_path)

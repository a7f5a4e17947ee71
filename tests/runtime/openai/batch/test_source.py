"""A batch input as a whole, with no ranks."""

import gzip
import hashlib
import json

import pytest

from tests.support.batch_files import chat_line
from tp_runtime import ConfigError
from tp_runtime.openai.batch.source import Source

REQUESTS = [chat_line(name, "base", "Grüß dich") for name in "abc"]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
NOT_JSONL = {
    "array": (json.dumps(REQUESTS), "JSON array"),
    "indented array": (json.dumps(REQUESTS, indent=2), "JSON array"),
    "array with a request a line": ("[\n" + ",\n".join(LINES) + "\n]\n", "JSON array"),
    "indented objects": ("\n".join(json.dumps(request, indent=2) for request in REQUESTS), "not batch JSONL"),
    "bodies alone": ("\n".join(json.dumps(request["body"]) for request in REQUESTS), "with a custom_id"),
    "csv": ("custom_id,prompt\na,Hello\n", "starts with b'custom_id,prompt'"),
    "gzip": (gzip.compress(json.dumps(list(range(2000))).encode(), mtime=0), "not batch JSONL"),
}


@pytest.mark.parametrize("content, words", NOT_JSONL.values(), ids=NOT_JSONL)
def test_a_file_that_is_not_jsonl_is_refused_once(tmp_path, content, words):
    (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else content.encode("utf-8-sig"))
    with pytest.raises(ConfigError, match=words):
        Source(tmp_path / "in")


@pytest.mark.parametrize("lines", [[], ["broken"], ["[1]", *LINES, "[2]"], ["[", *LINES], ["a title", LINES[0]]])
def test_bad_lines_beside_a_request_are_left_to_their_error_rows(tmp_path, lines):
    (tmp_path / "in").write_text("\n".join(lines))
    assert Source(tmp_path / "in").count == len(lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_digest_is_of_the_numbered_lines_in_any_encoding(tmp_path, encoding):
    (tmp_path / "in").write_bytes("\r\n".join(LINES).encode(encoding))
    numbered = "".join(f"{number} {line}\n" for number, line in enumerate(LINES, 1))
    assert Source(tmp_path / "in").digest == hashlib.sha256(numbered.encode()).hexdigest()[:16]

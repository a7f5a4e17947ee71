"""Writing the input of a batch job, and reading its output."""

import json

_GREEDY = dict(max_tokens=6, temperature=0)


def completion_line(custom_id, model, prompt, **fields):
    body = dict(model=model, prompt=prompt) | _GREEDY | fields
    return dict(custom_id=custom_id, method="POST", url="/v1/completions", body=body)


def chat_line(custom_id, model, content, **fields):
    body = dict(model=model, messages=[dict(role="user", content=content)]) | _GREEDY | fields
    return dict(custom_id=custom_id, method="POST", url="/v1/chat/completions", body=body)


def write_lines(path, lines):
    """Bytes are written as they are, and anything else as JSON."""
    with path.open("wb") as file:
        file.writelines((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(rows):
    """By `custom_id`, the text of each choice, for the rows that have an answer."""
    return {
        row["custom_id"]: [
            choice["text"] if "text" in choice else choice["message"]["content"]
            for choice in row["response"]["body"]["choices"]
        ]
        for row in rows
        if row["response"]
    }

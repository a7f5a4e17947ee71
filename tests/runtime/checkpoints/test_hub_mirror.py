"""A mirror of the hub may report a newer commit for a branch than the one whose files it holds."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tp_runtime import ModelError
from tp_runtime.adapters.folders import find_adapter
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.files import find_folder

HELD, NEWER = "a" * 40, "b" * 40


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        path = self.path.partition("?")[0].replace("/main", f"/{HELD}")
        route, name = path.removeprefix("/api/models/owner/name"), path.removeprefix(f"/owner/name/resolve/{HELD}/")
        if route in ("", f"/revision/{HELD}"):
            commit = HELD if HELD in self.path else NEWER
            info = {"id": "owner/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(info).encode())
        elif route == f"/tree/{HELD}":
            tree = [{"type": "file", "path": name, "size": len(data), "oid": oid(data)} for name, data in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif name in files:
            self.reply(200, files[name], {"X-Repo-Commit": HELD, "ETag": f'"{oid(files[name])}"'})
        else:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if NEWER in path else "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def mirror(zoo, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder, url = zoo.model("llama"), f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_every_file_of_a_model_comes_from_the_commit_of_its_config(mirror):
    with pytest.raises(ModelError, match="the hub did not supply it"):
        find_folder("owner/name", ["*.json"], ModelError)
    checkpoint = Checkpoint.open("owner/name")
    assert checkpoint.folder.name == HELD and all(HELD in tensor.path for tensor in checkpoint.tensors.values())
    for path in mirror.folder.iterdir():
        assert (checkpoint.folder / path.name).read_bytes() == path.read_bytes()


def test_so_does_every_file_of_an_adapter(mirror, zoo):
    mirror.folder = zoo.adapters("llama")["lora"]
    weights = find_adapter("owner/name") / "adapter_model.safetensors"
    assert weights.parent.name == HELD and weights.read_bytes() == (mirror.folder / weights.name).read_bytes()


def test_without_that_file_the_revision_decides(mirror):
    folder = find_folder("owner/name", ["config.json"], ModelError, HELD, commit_of="absent.json")
    assert (folder.name, [path.name for path in folder.iterdir()]) == (HELD, ["config.json"])

"""Models by name, from a stand-in for the Hub on the loopback interface, and from its cache."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from qkit_modules import load
from tiny import tiny_model, tiny_tokenizer

COMMIT, TOKENS = "c0ffee" + "0" * 34, torch.arange(8)[None]


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        """The status, the headers and the body."""
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if "/resolve/" not in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            about = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(listed if "/tree/" in path else about).encode()
        if "gated" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        name = path.split("/", 5)[5]
        self.server.asked.add(name)
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]

    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It serves a sharded model, whose shards have names of their own."""
    tiny_model("llama").save_pretrained(folder := tmp_path / "served", max_shard_size="200KB")
    tiny_tokenizer().save_pretrained(folder)
    files = {path.name.replace("model-0000", "part[a] "): path.read_bytes() for path in folder.iterdir()}
    files["model.safetensors.index.json"] = files["model.safetensors.index.json"].replace(b"model-0000", b"part[a] ")
    unwanted = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "original/tokenizer.model"], b"big")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked, server.wanted = files | unwanted | {"LICENSE": b"terms"}, set(), {*files, "LICENSE"}
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def test_shards_come_from_the_index_and_open_offline(hub, qkit, tmp_path, monkeypatch):
    want = tiny_model("llama")(TOKENS).logits
    assert torch.equal(load("some/model")(TOKENS).logits, want)
    assert hub.asked == hub.wanted
    assert len([name for name in hub.asked if name.startswith("part")]) > 1

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    qkit("quantize", "some/model", "-o", tmp_path / "out", "--format", "nf4")
    assert (tmp_path / "out/LICENSE").read_bytes() == b"terms"
    next(tmp_path.glob("cache/*/snapshots/*/LICENSE")).unlink()  # transformers would not have fetched it
    assert torch.equal(load("some/model")(TOKENS).logits, want)
    next(tmp_path.glob("cache/*/snapshots/*/part*")).unlink()
    with pytest.raises(ValueError, match=r"part\[a\] .* is missing, though"):
        load("some/model")


def test_a_gated_model_says_so(hub, qkit):
    with pytest.raises(SystemExit, match=r"'some/gated' is gated .* accept its terms"):
        qkit("generate", "some/gated")
    with pytest.raises(ValueError, match="is gated") as caught:
        load("some/gated")
    assert isinstance(caught.value.__cause__, huggingface_hub.errors.GatedRepoError)


def test_a_tokenizer_from_elsewhere(hub, qkit, llama, text, tmp_path):
    bare = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for command, *options in ("generate", "the"), ("eval", "--text", text):
        with pytest.raises(SystemExit, match="has none: name a model that has them with --tokenizer"):
            qkit(command, bare, *options)
        assert qkit(command, bare, *options, "--tokenizer", "some/model").out == qkit(command, llama, *options).out
    assert not [name for name in hub.asked if name.endswith(".safetensors")]
    qkit("quantize", bare, "-o", tmp_path / "out", "--format", "nf4", "--tokenizer", llama)
    qkit("export", tmp_path / "out", "-o", tmp_path / "dense", "--dense", "--tokenizer", "some/model")
    for folder in "out", "dense":
        assert (tmp_path / folder / "tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()

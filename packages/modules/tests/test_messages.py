"""What reaches the terminal when things go wrong, and when a model or a file has odd text."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import types
import unicodedata

import pytest
import torch
from qkit_modules.cli import progress
from qkit_modules.cli.terminal import printable
from qkit_modules.generation import sampling
from qkit_modules.quantize import job

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and file names")
TITLE = "\x1b]0;owned\x07\x9b2J\r"


def controls(text):
    return [char for char in text if unicodedata.category(char) == "Cc" and char not in "\n\t"]


@on_linux
def test_a_full_disk(qkit, llama, tmp_path, monkeypatch):
    import resource

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the limit would cut a module's cache short
    qkit("quantize", llama, "-o", tmp_path / "packed", "--format", "nf4")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit, *arguments in (
        (9000, "quantize", llama, "--format", "nf4", "--device", "cpu"),
        (50_000, "quantize", llama, "--format", "nf4", "--device", "cpu"),
        (200, "export", tmp_path / "packed", "--dense"),
        (50_000, "export", tmp_path / "packed", "--dense"),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        try:
            with pytest.raises(SystemExit, match=f"^qkit: .*{os.strerror(errno.EFBIG)}"):
                qkit(*arguments, "-o", tmp_path / "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("allocate", [lambda *_: torch.empty(1 << 60), lambda *_: bytearray(1 << 60)])
@pytest.mark.parametrize("place", ["qkit_modules.hf.opened.Opened.check", "transformers.LlamaForCausalLM.__init__"])
def test_no_memory_is_not_blamed_on_the_model(qkit, llama, tmp_path, monkeypatch, allocate, place):
    monkeypatch.setattr(place, allocate)
    with pytest.raises(SystemExit, match=r"^qkit: out of memory"):
        qkit("quantize", llama, "-o", tmp_path / "out", "--format", "nf4")


@on_linux
def test_paths_that_cannot_be_used(qkit, llama, tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    latin = shutil.copytree(llama, tmp_path / os.fsdecode(b"mod\xe8le"))
    for path, message in (loop, "Too many levels of symbolic links"), (latin, r"path in UTF-8, got .*mod\\xe8le"):
        for arguments in (
            ("quantize", path, "-o", tmp_path / "out"),
            ("quantize", llama, "-o", path / "out"),
            ("generate", llama, "--tokenizer", path),
            ("export", llama, "-o", path),
            ("inspect", path),
        ):
            with pytest.raises(SystemExit, match=message):
                qkit(*arguments)
    with pytest.raises(SystemExit, match="Too many levels of symbolic links"):
        qkit("eval", llama, "--text", loop)


@on_linux
def test_control_characters_are_escaped(qkit, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "reply", lambda *_, **__: f"naïve\n\t{TITLE}")
    monkeypatch.setattr(sampling, "reply", lambda *_, show, **__: show(f"naïve\n\t{TITLE}"))
    out = tmp_path / TITLE
    printed = [
        qkit("quantize", llama, "-o", out, "--format", "nf4"),
        qkit("generate", out),
        qkit("export", out, "-o", tmp_path / f"{TITLE}dense", "--dense"),
    ]
    assert printed[1].out == "naïve\n\t\\u001b]0;owned\\u0007\\u009b2J\\u000d\n"
    with pytest.raises(SystemExit) as caught:
        qkit("quantize", llama, "-o", out)
    for text in (*(each.out + each.err for each in printed), str(caught.value)):
        assert "u001b]0;owned" in text
        assert not controls(text)


def test_escaping_keeps_json_valid():
    text = "".join(map(chr, random.Random(0).choices([*range(256), 0x202E, 0x1F600], k=3000)))
    assert not controls(printable(text))
    assert json.loads(printable(json.dumps(text, ensure_ascii=False))) == text


@pytest.mark.parametrize(
    ("start", "environment", "policy"),
    [
        (["qkit", "quantize"], {}, "PASSIVE"),
        (["-m", "qkit_modules", "quantize"], {}, "PASSIVE"),
        (["qkit", "quantize"], {"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE"),
        (["qkit", "bench"], {}, "None"),
        (["train.py", "qkit"], {}, "None"),
    ],
)
def test_only_the_command_lets_idle_threads_sleep(tmp_path, start, environment, policy):
    """A stand-in for torch reports the setting that the real one would read."""
    (tmp_path / "torch.py").write_text("import os, sys\nsys.exit(str(os.environ.get('OMP_WAIT_POLICY')))")
    for name in "qkit", "train.py":
        (tmp_path / name).write_text("from qkit_modules.cli import main")
    inherited = {key: value for key, value in os.environ.items() if key != "OMP_WAIT_POLICY"}
    done = subprocess.run([sys.executable, *start], cwd=tmp_path, env=inherited | environment, capture_output=True)
    assert done.stderr.decode().strip() == policy


def test_a_stage_that_runs_again_has_a_new_clock(capsys, monkeypatch):
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=iter(range(0, 60, 10)).__next__))
    with progress.progress_display() as update:
        for done in 0, 1, 2, 0, 1, 2:
            update("Evaluating", done, 2)
    said = ["Evaluating: 1/2, 0:00:10 left", "Evaluating: 2/2, took 0:00:20"]
    assert capsys.readouterr().err.strip().splitlines() == 2 * said

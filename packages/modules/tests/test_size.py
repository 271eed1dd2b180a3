"""`--size` and `--dry-run`."""

import re

import pytest
import torch
from qkit_modules import load
from qkit_modules.evaluation.perplexity import evaluate
from qkit_modules.hf import tensor_files
from qkit_modules.hf.stream import Stream
from qkit_modules.hf.swap import packed_formats
from qkit_modules.quantize.size import parse_size
from tiny import save_tiny


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("text", "size"), [("3.5GB", 35 * 10**8), ("3.5 gb", 35 * 10**8), ("4GiB", 1 << 32), ("80MB", 8e7), ("123", 123)]
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "big", "0", "-1GB", "3.5", "infGB", "nanMB", "3,5GB"])
def test_other_sizes_are_refused(text):
    with pytest.raises(ValueError, match=f"size must be a number of bytes.* got {text!r}"):
        parse_size(text)


def test_a_size_is_filled_a_block_at_a_time_and_beats_one_width(qkit, text, tmp_path, monkeypatch):
    source = save_tiny("qwen3_moe", tmp_path / "source")
    options = "--calibration", text, "--no-mix", "--effort", "fast"
    qkit("quantize", source, "-o", tmp_path / "even", "--bits", 3, *options)
    monkeypatch.setattr(Stream, "whole", lambda _: pytest.fail("the whole model was loaded"))
    qkit("quantize", source, "-o", tmp_path / "sized", "--size", size := size_of(tmp_path / "even"), *options)
    assert size - 2500 < size_of(tmp_path / "sized") <= size
    assert len({format.spec.code.K for format in packed_formats(load(tmp_path / "sized")).values()}) > 2
    windows = torch.tensor(list(text.read_bytes()[:960])).view(10, 96) - 33
    sized, even = (
        evaluate(load(tmp_path / name), load(source), windows % 256, lambda *_: None).kl for name in ("sized", "even")
    )
    assert sized < 0.9 * even


def test_the_smallest_size_is_named_at_once_and_can_be_met(qkit, llama, text, tmp_path, monkeypatch):
    arguments = "quantize", llama, "-o", tmp_path / "out", "--calibration", text, "--effort", "fast"
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files.TensorFiles, "__getitem__", lambda *_: pytest.fail("a weight was read"))
        with pytest.raises(SystemExit, match=r"size must be at least [\d.]+MB for this model, got 0.001MB") as refusal:
            qkit(*arguments, "--size", "1KB")
    with pytest.raises(SystemExit, match="give either --size or --bits"):
        qkit(*arguments, "--size", "1GB", "--bits", 3)
    with pytest.raises(SystemExit, match="size needs layers whose width it may choose"):
        qkit(*arguments, "--size", "1GB", "--format", "nf4", "--head-bits", 4)
    assert not list(tmp_path.iterdir())
    least = re.search(r"least (\S+)", str(refusal.value))[1]
    qkit(*arguments, "--size", least)
    assert parse_size(least) - 2500 < size_of(tmp_path / "out") <= parse_size(least)


@pytest.mark.parametrize(
    ("kind", "options", "cache"),
    [
        ("llama", ["--calibration-tokens", 256, "--effort", "fast"], 2 * 80),
        ("gpt_oss", ["--format", "mxfp4"], 80 + 7),  # one of its layers keeps only a window
        ("gpt2", ["--format", "nf4", "--head-bits", 16], 2 * 80),
    ],
)
def test_a_dry_run_reads_no_weight_and_gives_the_size_to_the_byte(qkit, kind, options, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 30_000)
    arguments = "quantize", save_tiny(kind, tmp_path / "source"), "-o", tmp_path / "out", *options
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files.TensorFiles, "__getitem__", lambda *_: pytest.fail("a weight was read"))
        patch.setattr("qkit_modules.cli.report.size_text", str)
        predicted = qkit(*arguments, "--dry-run", "--context", 80).out
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    report = qkit(*arguments).out
    assert f"({size_of(tmp_path / 'out'):,} bytes)" in predicted
    assert re.search("Left dense.*", report)[0] in predicted
    assert f" {cache * 2 * 64 * 2} in 16 bits, for a context of 80 tokens" in predicted
    with pytest.raises(SystemExit, match="context must be from 1 to the model's 96 tokens, got 97"):
        qkit(*arguments, "--dry-run", "--context", 97)

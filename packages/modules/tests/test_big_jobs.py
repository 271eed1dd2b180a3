"""Streaming, resuming and recipes."""

import json
import subprocess
import sys

import pytest
import torch
from qkit_modules import load
from qkit_modules.generation import sampling
from qkit_modules.hf import stream, tensor_files
from qkit_modules.quantize import job, work
from qkit_modules.quantize.job import Job, write_checkpoint
from tiny import save_tiny


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny("mixtral", tmp_path_factory.mktemp("mixtral"), num_hidden_layers=3)


@pytest.fixture
def run(source, device):
    def run(output, stop_at=None, **settings):
        """Returns how many blocks were finished at each report. The embeddings and the head are the last two."""
        steps = []

        def progress(stage, done, total):
            if stage == "Quantizing blocks":
                steps.append(done)
                if done == stop_at:
                    raise KeyboardInterrupt

        settings = {"calibration_tokens": 256, "effort": "fast", "device": device} | settings
        write_checkpoint(Job(str(source), output, **settings), progress)
        return steps

    return run


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_killed_job_goes_on_and_gives_the_same_bytes(source, run, device, tmp_path):
    script = f"""
import os, pathlib
from qkit_modules.quantize.job import Job, write_checkpoint
output = pathlib.Path({str(tmp_path / "out")!r})
job = Job({str(source)!r}, output, effort="fast", calibration_tokens=256, device={device!r})
write_checkpoint(job, lambda stage, done, total: (stage, done) == ("Quantizing blocks", 2) and os._exit(9))
"""
    killed = subprocess.Popen([sys.executable, "-c", script])
    assert run(tmp_path / "unbroken") == [0, 1, 2, 3, 4, 5]
    assert killed.wait() == 9
    assert run(tmp_path / "out") == [2, 3, 4, 5]
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")
    assert {path.name for path in tmp_path.iterdir()} == {"out", "unbroken"}


def test_changed_settings_are_noticed(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out", stop_at=1, format="nf4")
    with pytest.raises(ValueError, match=r"other settings \(format was 'nf4', and is now 'fp4'\)"):
        run(tmp_path / "out", format="fp4")
    assert run(tmp_path / "out", format="fp4", overwrite=True) == [0, 1, 2, 3, 4, 5]


def test_a_full_disk_loses_no_finished_block(run, tmp_path, monkeypatch):
    def write_files(files, batches, **metadata):
        if "layers.2." in "".join(*files.values()):
            next(iter(files)).write_bytes(b"half")
            raise OSError(28, "No space left on device")
        tensor_files.write_files(files, batches, **metadata)

    with monkeypatch.context() as patch:
        patch.setattr(work, "write_files", write_files)
        with pytest.raises(OSError, match="No space left on device; the finished blocks are kept"):
            run(tmp_path / "out", format="mxfp4")
    assert run(tmp_path / "out", format="mxfp4") == [2, 3, 4, 5]
    run(tmp_path / "unbroken", format="mxfp4")
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")


def test_two_jobs_cannot_share_an_output(run, tmp_path):
    with work.work_for(tmp_path / "out", {}, restart=False), pytest.raises(ValueError, match="by another qkit"):
        run(tmp_path / "out", format="nf4")


def test_a_model_larger_than_memory(qkit, source, text, tmp_path, monkeypatch):
    most, load_block = [], stream.Stream.load

    def counting(self, block):
        load_block(self, block)
        with torch._C.DisableTorchFunction():  # or the trial run would leave that layer dense
            most.append(sum(next(each.parameters()).untyped_storage().nbytes() > 8 for each in self.names))

    arguments = "quantize", source, "--effort", "fast", "--calibration-tokens", 256, "-o"
    usual = qkit(*arguments, tmp_path / "usual", "--calibration", text, "--no-mix").out
    monkeypatch.setattr(job, "fits", lambda size, device: False)
    monkeypatch.setattr(job, "load_model", lambda *_: pytest.fail("a whole model was loaded"))
    monkeypatch.setattr(sampling, "Decoder", lambda _: pytest.fail("on a GPU, it would warn of the stream's hooks"))
    monkeypatch.setattr(stream.Stream, "load", counting)
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 100_000)
    with pytest.raises(SystemExit, match="give a text file with --calibration"):
        qkit(*arguments, tmp_path / "out")
    report = qkit(*arguments, tmp_path / "out", "--calibration", text).out
    assert max(most) == 1
    assert [line for line in usual.splitlines() if "KL div" in line][0] in report  # noqa: RUF015
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    torch.testing.assert_close(*(load(tmp_path / name).state_dict() for name in ("out", "usual")), rtol=0, atol=0)


RECIPE = """# naïve
format = "nf4"
exclude = ["layers.0"]
[[layers]]
match = ["experts", "lm_head"]
format = "trellis"
bits = 3
[[layers]]
match = "2.self_attn.[qk]_proj"
format = "int8"
"""


def test_a_recipe_and_what_inspect_shows_of_it(qkit, source, text, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE, "utf-16", newline="\r\n")
    options = "--recipe", tmp_path / "recipe.toml", "--calibration", text, "--calibration-tokens", 256
    qkit("quantize", source, "-o", tmp_path / "out", "--effort", "fast", *options)
    layers = {
        k.removeprefix("model.layers."): v
        for k, v in json.loads(qkit("inspect", tmp_path / "out", "--json").out).items()
    }
    names = "0.mlp.experts.down_proj", "1.mlp.experts.down_proj", "1.self_attn.q_proj", "2.self_attn.q_proj", "lm_head"
    assert [layers[name]["format"] for name in names] == ["bfloat16", "trellis", "nf4", "int8", "trellis"]
    assert (layers[names[0]]["bits"], layers[names[3]]["bits"]) == (16, 8.5)
    assert layers[names[3]]["error"] < 1e-4 < layers[names[2]]["error"] < 0.02
    assert "left out by" in layers[names[0]]["note"]
    assert f"{layers['lm_head']['error']:.2%}" in qkit("inspect", tmp_path / "out").out.splitlines()[-1]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("bits = ", "must be TOML"),
        ("bit = 3", "may have format, bits, effort, include, exclude, layers, code, .*head_bits, got 'bit'"),
        ('bits = "3"', "bits must be a number, got '3'"),
        ('[layers]\nmatch = "mlp"', r"each under \[\[layers\]\]"),
        ("[[layers]]\nbits = 3", "match must be a pattern or a list of patterns, got None"),
        ('[[layers]]\nmatch = "mlp"\nformat = "int8"\nbits = 4', "bits must be 8 for format 'int8', got 4"),
    ],
)
def test_a_bad_recipe(qkit, source, tmp_path, recipe, message):
    (tmp_path / "recipe.toml").write_text(recipe)
    with pytest.raises(SystemExit, match=message):
        qkit("quantize", source, "-o", tmp_path / "out", "--recipe", tmp_path / "recipe.toml")

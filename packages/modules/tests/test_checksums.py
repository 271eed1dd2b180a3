"""Damage to a checkpoint, and who notices it."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from qkit_modules import QkitConfig, load, quantize_model
from qkit_modules.checkpoints.inspection import verify_model
from qkit_modules.hf.tensor_files import TensorFiles, write_files
from qkit_modules.quantize.job import Job, write_checkpoint
from safetensors.torch import load_file, save_file
from tiny import tiny_model
from transformers import AutoModelForCausalLM

DATA = Path(__file__).parent / "data"
LAYER = "model.layers.0.mlp.up_proj"


def assert_refused(folder, message):
    for call in load, AutoModelForCausalLM.from_pretrained, lambda path: verify_model(path, False):
        with pytest.raises(ValueError, match=message):
            call(folder)


def saved(folder, format="nf4", scale=0.08, **options):
    quantize_model(tiny_model("llama", initializer_range=scale), QkitConfig(format)).save_pretrained(folder, **options)
    return folder


@pytest.fixture(params=["qkit quantize", "save_pretrained", "the stored fixture"])
def folder(request, llama, tmp_path):
    if request.param == "qkit quantize":
        return write_checkpoint(Job(str(llama), tmp_path / "out", "nf4"), lambda *_: None).folder
    if request.param == "save_pretrained":
        return saved(tmp_path)
    return shutil.copytree(DATA / "checkpoint-v2-checksums", tmp_path / "copy")


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-64] + bytes(64), lambda data: data[:-3000] + bytes([data[-3000] ^ 1]) + data[-2999:]],
    ids=["a zeroed tail", "one bit"],
)
def test_changed_bytes(folder, damage):
    assert "match" in verify_model(folder, False)
    (weights := folder / "model.safetensors").write_bytes(damage(weights.read_bytes()))
    assert_refused(folder, r"model\.safetensors is damaged.* does not match its checksum")


def test_shards_of_two_models(tmp_path):
    one, other = (saved(tmp_path / str(scale), scale=scale, max_shard_size="40KB") for scale in (0.08, 0.1))
    shutil.copy(max(other.glob("*.safetensors")), one)
    assert_refused(one, "they are of two models")


@pytest.mark.parametrize(
    ("format", "key", "value", "message"),
    [
        ("nf4", f"{LAYER}.absmax", torch.nan, "NaN or infinity"),
        ("int8", f"{LAYER}.SCB", torch.inf, "NaN or infinity"),
        ("nf4", "model.norm.weight", -torch.inf, "NaN or infinity"),
        ("mxfp4", f"{LAYER}.scales", 255, "255, which stands for NaN"),
    ],
)
def test_values_that_are_not_finite_need_no_checksum(tmp_path, format, key, value, message):
    tensors = {name: t.clone() for name, t in load_file(saved(tmp_path, format) / "model.safetensors").items()}
    tensors[key].view(-1)[-1] = value
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_refused(tmp_path, f"must be finite, but {key} holds {message}")


def test_verify_notices_any_byte_of_any_file(qkit, tmp_path):
    folder, chance = shutil.copytree(DATA / "checkpoint-v2-checksums", tmp_path / "copy"), random.Random(0)
    paths = sorted(folder.iterdir())
    assert f"Verified: every byte of {len(paths)} files matches" in qkit("inspect", folder, "--verify").out
    assert LAYER in json.loads(qkit("inspect", folder, "--verify", "--json").out)
    for path in paths:
        data = path.read_bytes()
        for at in 0, len(data) - 1, *chance.sample(range(len(data)), 20):
            path.write_bytes(data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :])
            with pytest.raises(ValueError, match=f"{path.name} is damaged"):
                verify_model(folder, False)
        path.write_bytes(data)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SystemExit, match=r"tokenizer\.json is missing"):
        qkit("inspect", folder, "--verify")


@pytest.mark.parametrize("name", ["checkpoint-v1", "checkpoint-v2", "bitsandbytes-4bit"])
def test_verify_claims_no_more_than_it_can_know(qkit, name):
    assert "Verified: it has no checksums" in qkit("inspect", DATA / name, "--verify").out


def test_a_model_that_was_changed_on_purpose_saves_with_new_checksums(folder, tmp_path):
    model = load(folder)
    model.model.norm.weight.data.mul_(2)
    model.save_pretrained(folder)
    assert torch.equal(load(folder).model.norm.weight, model.model.norm.weight)


@pytest.mark.parametrize("seed", range(8))
def test_the_library_reads_what_we_write(tmp_path, seed):
    chance, kinds = random.Random(seed), (torch.float32, torch.bfloat16, torch.int16, torch.uint8, torch.bool)
    tensors = {}
    for i in range(chance.randint(1, 6)):
        values = 9 * torch.rand([chance.randint(0, 5) for _ in range(chance.randint(0, 3))])
        tensors[f"naïve.{i}"] = values.to(chance.choice(kinds)).permute([*range(values.dim())][::-1])
    write_files({tmp_path / "file": tensors}, [{name: tensor} for name, tensor in tensors.items()])
    for found in load_file(tmp_path / "file"), dict(TensorFiles([tmp_path / "file"])):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from qkit_modules import load
from qkit_modules.quantize import job
from qkit_modules.quantize.job import Job, write_checkpoint
from safetensors.torch import load_file, save_file
from tiny import rel, save_tiny

DATA = Path(__file__).parent / "data"
LAYER = "model.layers.0.mlp.up_proj"


def quantize(source, output, text, **settings):
    return write_checkpoint(Job(str(source), output, calibration=text, **settings), lambda *_: None)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "checkpoint-v1", tmp_path / "copy")


@pytest.mark.parametrize(
    "name", ["checkpoint-v1", "checkpoint-v2", "checkpoint-v2-checksums", "checkpoint-v3", "checkpoint-v3-tied"]
)
def test_every_version_still_opens(device, name):
    expected = load_file(DATA / f"{name}-logits.safetensors", device)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 3e-2)):
        logits = load(DATA / name, device, dtype)(expected["tokens"]).logits
        assert logits.dtype == dtype
        assert rel(logits, expected["logits"]) <= tolerance


def test_dense_tensors_keep_their_dtype_and_their_ties(tmp_path, text):
    source = save_tiny("llama", tmp_path / "source")
    original = load_file(source / "model.safetensors")
    original["model.norm.weight"] = torch.rand(64) + 1  # wider than the dtype in the config
    save_file(original, source / "model.safetensors", {"format": "pt"})
    quantize(source, tmp_path / "out", text, embedding_bits=16, head_bits=16)
    stored = load_file(tmp_path / "out/model.safetensors")
    dense = {name: tensor for name, tensor in stored.items() if "_proj." not in name}
    torch.testing.assert_close(dense, {k: v for k, v in original.items() if "_proj." not in k}, rtol=0, atol=0)
    model = load(tmp_path / "out", dtype=torch.bfloat16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for key, tensor in model.get_submodule(LAYER).state_dict().items():
        torch.testing.assert_close(tensor, stored[f"{LAYER}.{key}"], rtol=0, atol=0)


def test_same_settings_give_the_same_bytes(llama, tmp_path, device):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        quantize(llama, tmp_path / name, None, seed=seed, calibration_tokens=256, device=device)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_a_loaded_model_is_free_of_its_file(folder):
    model, tokens = load(folder, dtype=torch.bfloat16), torch.arange(8)[None]
    before, weights = model(tokens).logits, folder / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert torch.equal(model(tokens).logits, before)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_loaded_model_saves_again_in_shards(kind, text, tmp_path):
    quantize(save_tiny(kind, tmp_path / "source"), tmp_path / "out", text)
    model, tokens = load(tmp_path / "out"), torch.arange(8)[None]
    model.save_pretrained(tmp_path / "again", max_shard_size="40KB")
    assert (tmp_path / "again/model.safetensors.index.json").exists()
    assert torch.equal(load(tmp_path / "again")(tokens).logits, model(tokens).logits)


def test_transformers_opens_a_checkpoint_only_once_qkit_is_imported(tmp_path):
    """Each format, and experts alone, in a process of its own."""
    source, folders = save_tiny("mixtral", tmp_path / "source"), [DATA / "checkpoint-v1"]
    for form, only in (("nf4", "q_proj"), ("int8", "q_proj"), ("mxfp4", "experts"), ("nf4", "experts")):
        folders.append(quantize(source, tmp_path / f"{form}-{only}", None, format=form, include=(only,)).folder)
    script = """
import sys, pytest
from transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(folder)
import qkit_modules
assert all(AutoModelForCausalLM.from_pretrained(folder).is_quantized for folder in sys.argv[1:])
"""
    first = """
import sys, qkit_modules
assert "transformers" not in sys.modules
from transformers import AutoModelForCausalLM
assert AutoModelForCausalLM.from_pretrained(sys.argv[1]).is_quantized
"""
    for run in [subprocess.Popen([sys.executable, "-c", code, *folders]) for code in (script, first)]:
        assert run.wait() == 0


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (f"{LAYER}.weight", lambda t: t[1:], r"weight must have shape \[32, 48\], got \[31, 48\]"),
        (f"{LAYER}.weight", lambda t: t.half(), "weight must be torch.int16, got torch.float16"),
        (f"{LAYER}.tlut", lambda t: t[:256], r"tlut must have shape \[512, 2\]"),
        (f"{LAYER}.SV", lambda t: t / 0, "must be finite, but .*SV"),
        (f"{LAYER}.SU", lambda t: None, "SU is missing"),
        (f"{LAYER}.bias", lambda t: torch.zeros(112), "bias is not a tensor of this model"),
        ("model.norm.weight", lambda t: t * torch.nan, "must be finite, but model.norm.weight"),
        ("model.norm.weight", lambda t: None, "model.norm.weight is missing"),
        ("model.embed_tokens.weight", lambda t: t[1:], "embed_tokens.weight must have shape"),
    ],
)
def test_tensors_that_disagree_with_the_config(folder, key, change, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors[key] = change(tensors.get(key))
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"is refused: .*{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, q, g: g["settings"].update(K=4), "weight must have shape"),
        (lambda c, q, g: g["settings"].update(L=16), r"code must be \[16, "),  # no shape depends on these two
        (lambda c, q, g: g["settings"].update(rcp=2), "rcp must be 2"),
        (lambda c, q, g: g["settings"].update(padded_shape=[64, 96]), "padded_shape must be"),
        (lambda c, q, g: g["settings"].update(K="3"), "K must be an integer"),
        (lambda c, q, g: g["settings"].pop("layout"), "missing or unknown entries: layout"),
        (lambda c, q, g: g["layers"].append("model.norm"), "model.norm is not a linear layer"),
        (lambda c, q, g: g.update(format="nf3"), "format must be one of .*trellis, got 'nf3'"),
        (lambda c, q, g: q.update(format_version=4), "format_version must be from 1 to 3, got 4"),
        (lambda c, q, g: q.pop("groups"), "malformed"),
        (lambda c, q, g: c.update(intermediate_size=128), r"has shape \[128, 64\] in this model"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    change(config, config["quantization_config"], config["quantization_config"]["groups"][0])
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"is refused: .*{message}"):
        load(folder)


def test_damaged_files(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ValueError, match="damaged or cut short"):
        load(folder)
    weights.rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside.safetensors"}}')
    with pytest.raises(ValueError, match="must name files in its own folder"):
        load(folder)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_checkpoint_and_only_the_finished_blocks(
    folder, llama, text, monkeypatch, failure
):
    def fail(*_, **__):
        raise failure

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(job, "write_tensors", fail)
    for output in (folder, folder.parent / "new"):
        with pytest.raises(type(failure)):
            quantize(llama, output, text, overwrite=True)
    assert {path.suffix for path in folder.parent.iterdir() if path != folder} == {".partial"}
    assert not [path for path in folder.parent.glob("*.partial/*") if path.is_dir()]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_folder_that_appears_meanwhile_costs_neither_it_nor_the_work(llama, text, tmp_path):
    def intrude(*_):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out/notes.txt").write_text("mine")

    with pytest.raises(ValueError, match="the finished checkpoint is in") as caught:
        write_checkpoint(Job(str(llama), tmp_path / "out", calibration=text), intrude)
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert load(str(caught.value).rpartition(" is in ")[2]).get_submodule(LAYER).weight.dtype == torch.int16

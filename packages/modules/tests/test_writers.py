"""Folders that auto-round and llm-compressor write now. `nox -s writers` installs them."""

import json

import pytest
import torch
from qkit_modules import load
from safetensors.torch import load_file
from tiny import rel, save_tiny

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 64}


def assert_exported_as(qkit, folder, want, tmp_path):
    qkit("export", folder, "-o", tmp_path / "dense", "--dense")
    got = load_file(tmp_path / "dense" / "model.safetensors")
    assert len(want) >= 7
    for name, weight in want.items():
        assert torch.equal(got[name], weight.to(got[name].dtype)), name
    tokens = torch.arange(12)[None]
    assert rel(load(folder)(tokens).logits, load(tmp_path / "dense")(tokens).logits) < 2e-2


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W3A16", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16"])
def test_llm_compressor(scheme, kind, qkit, tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from llmcompressor import model_free_ptq

    source, folder = save_tiny(kind, tmp_path / "source", num_hidden_layers=1, **SIZES), tmp_path / "packed"
    ignore = ["lm_head", "model.embed_tokens", r"re:.*mlp\.gate$"]
    model_free_ptq(source, folder, scheme=scheme, ignore=ignore, max_workers=1, device="cpu")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    (own,), tensors = QuantizationConfig(**settings).config_groups.values(), load_file(folder / "model.safetensors")
    reader, want = BaseCompressor.get_value_from_registry(settings["format"]), {}
    for at in [key.removesuffix("weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        stored = {key.removeprefix(at): tensor for key, tensor in tensors.items() if key.startswith(at)}
        want[f"{at}weight"] = reader.decompress(stored, own)["weight"]
    assert_exported_as(qkit, folder, want, tmp_path)


@pytest.mark.parametrize(
    ("format", "scheme", "sym"),
    [
        *[("auto_gptq", f"W{bits}A16", bits != 4) for bits in (2, 3, 4, 8)],
        ("auto_awq", "W4A16", False),
        ("fp8", "FP8_BLOCK", True),
    ],
)
def test_auto_round(format, scheme, sym, tmp_path, monkeypatch):
    from auto_round import AutoRound

    monkeypatch.chdir(tmp_path)  # where it leaves a folder
    source = save_tiny("qwen3", tmp_path / "source", torch.float16, num_hidden_layers=1, **SIZES)
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "enable_torch_compile": False}
    job = AutoRound(str(source), scheme=scheme, sym=sym, **options)
    state = {name.replace(".orig_layer", ""): tensor for name, tensor in job.quantize()[0].state_dict().items()}
    rounded = {name: tensor.clone() for name, tensor in state.items() if name.endswith("_proj.weight")}
    job.save_quantized(str(tmp_path / "packed"), format=format)
    (config,) = (tmp_path / "packed").rglob("config.json")
    got = load(config.parent).state_dict()
    assert len(rounded) == 7
    for name, want in rounded.items():  # which it has rounded to 16 bits
        assert rel(got[name], want) < torch.finfo(want.dtype).eps, name

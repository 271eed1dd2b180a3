"""GPTQ, AWQ, block FP8 and compressed-tensors, and other quantized models as sources.

data/foreign has one-block models that auto-round and llm-compressor wrote, with their logits for the tokens 3 to 14.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from qkit_blockwise import dequantize_4bit, quantize_nf4
from qkit_modules import QkitConfig, load, quantize_model
from qkit_modules.checkpoints import loading
from qkit_modules.checkpoints.foreign.codes import DECODERS, fields
from qkit_modules.hf.swap import packed_parts
from qkit_modules.hf.tensor_files import TensorFiles
from safetensors.torch import load_file, save_file
from tiny import rel, save_tiny
from transformers import AutoModelForCausalLM

DATA, TOKENS = Path(__file__).parent / "data" / "foreign", torch.arange(3, 15)[None]
DOWN = "model.layers.0.mlp.down_proj."
pytestmark = pytest.mark.filterwarnings("ignore:qkit slow path.*are decoded")


@pytest.mark.parametrize("name", sorted(path.name for path in DATA.glob("[!e]*") if path.is_dir()))
def test_each_gives_its_golden_logits_and_exports_those_weights(name, qkit, device, tmp_path):
    with pytest.warns(UserWarning, match="weights are decoded to torch.float32") as said:
        model = load(DATA / name, device, torch.float32)
    assert len(said) == 1
    assert not hasattr(model.config, "quantization_config")
    assert (
        rel(model(TOKENS.to(device)).logits.cpu().flatten(), load_file(DATA / "logits.safetensors")[name].flatten())
        < 1e-5
    )
    assert "7 were decoded" in qkit("export", DATA / name, "-o", tmp_path / "dense", "--dense").out
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(dense.state_dict(), model.to("cpu", dense.dtype).state_dict(), rtol=0, atol=0)


def changed(source, folder, settings=None, tensors=None):
    """A tensor of None is removed."""
    if source != folder:
        shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | (settings or {})
    (folder / "config.json").write_text(json.dumps(config))
    found = load_file(folder / "model.safetensors") | (tensors or {})
    save_file(
        {key: t.clone() for key, t in found.items() if t is not None}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def words_of(codes, bits):
    """Each row as int32 words, the lowest bits first; by Python's own integers."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = [sum(code << bits * i for i, code in enumerate(row)).to_bytes(size, "little") for row in codes.tolist()]
    return torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.int32).view(len(codes), -1)


def decoded(method, settings, **tensors):
    tensors = {f"layer.{key}": tensor for key, tensor in tensors.items()}
    (layer,) = DECODERS[method].layers(settings, tensors, tensors).values()
    weight = layer.decode(tensors)
    assert weight.shape == tuple(layer.shape)
    return weight


@pytest.mark.parametrize("bits", range(1, 9))
def test_fields_may_straddle_words(bits):
    codes = torch.randint(1 << bits, (3, 45))
    assert torch.equal(fields(words_of(codes, bits), bits, 45).long(), codes)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_with_any_zero_and_a_short_last_group(bits, version):
    codes, zeros, scales = (
        torch.randint(1 << bits, (32, 96)),
        torch.randint(1 << bits, (2, 32)),
        torch.randn(2, 32).half(),
    )
    zeros[0, :3], stored = 0, None
    if version == "gptq":  # as GPTQModel stores them
        borrowed = (words_of(zeros, bits).long() - words_of(torch.ones_like(zeros), bits)).to(torch.int32)
        stored = words_of((zeros - 1) % 8, 3) if bits == 3 else borrowed
    settings = {
        "bits": 4,
        "group_size": 32,
        "checkpoint_format": version,
        "dynamic": {"+:lay": {"bits": bits, "group_size": 64}},
    }
    qzeros, group = words_of(zeros, bits) if stored is None else stored, torch.arange(96) // 64
    got = decoded("gptq", settings, qweight=words_of(codes, bits).T, qzeros=qzeros, scales=scales)
    assert torch.equal(got, scales.float().T[:, group] * (codes - zeros.T[:, group]))


def test_fp8_with_short_blocks_and_scales_in_one_byte():
    codes, exponents = torch.randn(5, 7).to(torch.float8_e4m3fn), torch.randint(120, 130, (2, 4), dtype=torch.uint8)
    want = codes.float() * 2.0 ** (exponents[torch.arange(5) // 4][:, torch.arange(7) // 2] - 127.0)
    for scales in exponents, exponents.view(torch.float8_e8m0fnu), 2.0 ** (exponents - 127.0):
        assert torch.equal(decoded("fp8", {"weight_block_size": [4, 2]}, weight=codes, weight_scale_inv=scales), want)
    pairs, settings = (
        torch.full((1, 16), 0x72 - 128, dtype=torch.int8),
        {"weight_block_size": [4, 2], "expert_dtype": "fp4"},
    )
    got = decoded("fp8", settings, weight=pairs, weight_scale_inv=torch.tensor([[128]], dtype=torch.uint8))
    assert got.tolist() == [[2.0, -12.0] * 16]


def test_compressed_tensors_takes_the_scheme_that_names_the_layer():
    def scheme(target, format, **weights):
        return {"targets": [target], "format": format, "weights": weights}

    others = {"any": scheme("Linear", "float-quantized", type="float", num_bits=8, strategy="channel")}
    settings = {"format": "mixed-precision", "quantization_status": "compressed", "config_groups": others}
    codes, zeros, scales, group = (
        torch.randint(8, (5, 12)),
        torch.randint(8, (5, 3)),
        torch.randn(5, 3),
        torch.randperm(12) // 4,
    )
    others["own"] = scheme("re:lay", "pack-quantized", num_bits=3, symmetric=False, strategy="group", group_size=4)
    tensors = {"weight_packed": words_of(codes, 3), "weight_zero_point": words_of(zeros.T, 3).T, "weight_scale": scales}
    got = decoded(
        "compressed-tensors", settings, weight_shape=torch.tensor([5, 12]), weight_g_idx=group.int(), **tensors
    )
    assert torch.equal(got, scales[:, group] * (codes - zeros[:, group]))
    others["name"] = scheme("layer", "int-quantized", type="int", num_bits=8, strategy="tensor")
    got = decoded("compressed-tensors", settings, weight=codes.to(torch.int8), weight_scale=torch.tensor([0.5]))
    assert torch.equal(got, codes / 2)


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("gptq4", {"checkpoint_format": "marlin"}, {}, "checkpoint_format must be 'gptq' or 'gptq_v2', got 'marlin'"),
        ("gptq4", {"pack_dtype": "int16"}, {}, "pack_dtype must be"),
        ("gptq4", {"bits": 8}, {}, r"qweight must be torch.int32 \[\d+, \d+\], got"),
        ("gptq4", {}, {f"{DOWN}g_idx": torch.full((256,), 2, dtype=torch.int32)}, "a group from 0 to 1"),
        ("gptq4", {}, {f"{DOWN}bias": torch.ones(128)}, "down_proj.bias is not a tensor of this model"),
        ("gptq4-act-order", {}, {f"{DOWN}g_idx": None}, "g_idx is missing"),
        ("gptq4", {"quant_method": "auto-round"}, {}, "quant_method is 'auto-round'"),
        ("awq", {"version": "GEMV"}, {}, "version must be 'gemm', got 'GEMV'"),
        ("awq", {}, {f"{DOWN}scales": torch.full((2, 128), torch.inf)}, "must be finite"),
        ("fp8-block", {"weight_block_size": None}, {}, "weight_block_size must be given"),
        ("fp8-block", {}, {f"{DOWN}weight_scale_inv": None}, "down_proj.weight is in torch.float8_e4m3fn, so it must"),
        ("ct-w4", {"transform_config": {"a": 1}}, {}, "transform_config must be empty"),
        ("ct-w4", {"format": "marlin-24"}, {}, "format must be .* got 'marlin-24'"),
        ("ct-w4", {"config_groups": {"a": {"weights": {"num_bits": 4}}}}, {}, "malformed"),
        ("ct-w4-asym", {}, {f"{DOWN}weight_zero_point": None}, "weight_zero_point is missing"),
    ],
)
def test_other_variants_and_damage_are_refused(name, settings, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(changed(DATA / name, tmp_path / "model", settings, tensors))


def test_what_other_writers_add_or_keep_elsewhere_changes_nothing(tmp_path):
    extras = {f"{DOWN}bias": torch.zeros(128), f"{DOWN}g_idx": None, "model.layers.0.self_attn.k_scale": torch.ones(())}
    extras["model.layers.1.eh_proj.weight"] = torch.ones(2, 2)  # a block for speculation, as DeepSeek-V3 has
    folder = changed(DATA / "gptq4", tmp_path / "model", {}, extras)
    config = json.loads((folder / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(load(folder)(TOKENS).logits, load(DATA / "gptq4")(TOKENS).logits)


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(loading, "free_bytes", lambda _: 500_000)
    monkeypatch.setattr(TensorFiles, "__getitem__", lambda *_: pytest.fail("a tensor was read"))
    with pytest.raises(ValueError, match="must be decoded to run, and would take"):
        load(DATA / "awq")


def in_fp8(key, weight):
    scales = torch.rand(*(-(-size // 32) for size in weight.shape)) / 100 + 0.01
    whole = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / whole).to(torch.float8_e4m3fn)
    return {key: codes, f"{key}_scale_inv": scales}, codes.float() * whole


def in_nf4(key, weight):
    codes, state = quantize_nf4(weight)
    return {key: codes} | {f"{key}.{k}": t for k, t in state.as_dict(packed=True).items()}, dequantize_4bit(
        codes, state
    )


WRITERS = {
    "fp8": (in_fp8, {"weight_block_size": [32, 32]}),
    "bitsandbytes": (in_nf4, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
}


def quantized_by_others(kind, method, folder):
    """A folder with the text part's layers in that method's tensors, and one with the weights that they stand for."""
    dense, (write, settings) = save_tiny(kind, folder / "dense", torch.float32), WRITERS[method]
    coded, rounded, turn = {}, {}, torch.t if kind == "gpt2" else torch.clone
    for key, t in load_file(dense / "model.safetensors").items():
        if t.dim() == 3 and ".experts." in key:  # Llama 4's, which quantizers store one by one
            owner, kinds = key.rpartition(".")[0], key.rpartition(".")[2].split("_")[:-1]
            parts = [
                (f"{owner}.{i}.{k}_proj.weight", w)
                for i, e in enumerate(t.mT)
                for k, w in zip(kinds, e.chunk(len(kinds)), strict=True)
            ]
            made = [write(name, weight.contiguous()) for name, weight in parts]
            coded |= {key: None} | {name: t for tensors, _ in made for name, t in tensors.items()}
            rounded[key] = torch.cat([weight for _, weight in made]).view(t.mT.shape).mT.contiguous()
        elif t.dim() == 2 and min(t.shape) > 8 and (".layers." in key or ".h." in key) and "vis" not in key:
            tensors, weight = write(key, turn(t).contiguous())
            coded, rounded[key] = coded | tensors, turn(weight).contiguous()
    source = changed(dense, folder / method, {"quant_method": method} | settings, coded)
    save_file(load_file(dense / "model.safetensors") | rounded, dense / "model.safetensors", {"format": "pt"})
    return source, dense


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *[(kind, "fp8") for kind in ("deepseek_v3", "llama4")],
        *[(kind, "bitsandbytes") for kind in ("mixtral", "gemma3", "gpt2", "llama4")],
    ],
)
def test_every_command_takes_a_quantized_source_for_the_dense_model_that_it_stands_for(
    kind, method, qkit, text, tmp_path
):
    source, dense = quantized_by_others(kind, method, tmp_path)
    assert rel((model := load(source))(TOKENS).logits, load(dense)(TOKENS).logits) < 1e-5
    assert bool(packed_parts(model)) == (method == "bitsandbytes")
    qkit("export", source, "-o", tmp_path / "out", "--dense")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path / "out", dense)))
    options = "--format", "mxfp4", "--embedding-bits", 16, "--head-bits", 16
    for each in source, dense:
        qkit("quantize", each, "-o", each / ".." / f"from-{each.name}", *options)
    first, second = (load_file(tmp_path / f"from-{each.name}" / "model.safetensors") for each in (source, dense))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    size = (tmp_path / "from-dense" / "model.safetensors").stat().st_size
    assert f"({size:,} bytes)" in qkit("quantize", source, "-o", tmp_path / "no", "--dry-run", *options).out
    assert (
        json.loads(qkit("eval", dense, "--reference", source, "--text", text, "--windows", 1, "--json").out)["kl"]
        < 1e-6
    )


def test_gpt_oss_in_mxfp4_as_a_source(qkit, tmp_path):
    dense = save_tiny("gpt_oss", tmp_path / "dense", torch.float32)
    quantize_model(load(dense), QkitConfig("mxfp4", include="*experts*")).save_pretrained(tmp_path / "ours")
    qkit("export", tmp_path / "ours", "-o", tmp_path / "theirs", "--tokenizer", dense)
    qkit("export", tmp_path / "theirs", "-o", tmp_path / "decoded", "--dense")
    assert rel(load(tmp_path / "decoded")(TOKENS).logits, load(tmp_path / "ours")(TOKENS).logits) < 1e-5
    for name in "theirs", "decoded":
        qkit("quantize", tmp_path / name, "-o", tmp_path / f"from-{name}", "--format", "nf4")
    assert torch.equal(*(load(tmp_path / f"from-{name}")(TOKENS).logits for name in ("theirs", "decoded")))

"""Opening the folders of QTIP, bitsandbytes and gpt-oss, and exporting ours."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from qkit_blockwise import dequantize_4bit, quantize_nf4
from qkit_codebooks import Code, MatrixSpec
from qkit_layouts import dequantize_mx, quantize_mx
from qkit_modules import QkitConfig, TrellisLinear, load, quantize_model
from qkit_modules.hf.swap import packed_parts
from safetensors.torch import load_file, save_file
from tiny import rel, save_tiny, tiny_model, with_decoded_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

DATA = Path(__file__).parent / "data"
TOKENS = torch.arange(3, 27).view(2, 12)


def rewrite(folder, tensors, **config):
    """As two shards."""
    (folder / "model.safetensors").unlink()
    places = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for name in set(places.values()):
        shard = {key: t.contiguous().clone() for key, t in tensors.items() if places[key] == name}
        save_file(shard, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


@pytest.mark.parametrize("name", ["bitsandbytes-4bit", "bitsandbytes-8bit"])
def test_a_folder_that_transformers_wrote_with_bitsandbytes(device, name):
    expected = load_file(DATA / f"{name}-logits.safetensors", device)
    logits = load(DATA / name, device, torch.float32)(expected["tokens"]).logits
    assert rel(logits, expected["logits"]) < (1e-5 if "4bit" in name else 1e-2)  # one code can round otherwise


@pytest.mark.parametrize("split", [False, True])
def test_a_qtip_folder_with_no_rcp_or_tp_rank(device, tmp_path, split):
    source = save_tiny("llama", tmp_path, torch.float32, hidden_size=128, intermediate_size=256)
    dense, tensors = load(source), load_file(source / "model.safetensors")
    params = {"L": 16, "K": 2, "V": 2, "tlut_bits": 9, "decode_mode": "quantlut_sym", "td_x": 16, "td_y": 16}
    params |= {"codebook": "bitshift", "split_for_tp": split, "skip_list": ["1_q"]}
    for name, layer in dense.named_modules():
        if name.endswith("_proj") and not name.endswith("1.self_attn.q_proj"):
            rows, columns = tensors.pop(f"{name}.weight").shape
            shape = MatrixSpec.for_qtip(Code(16, 2, 2, "quantlut_sym", 9), rows, columns, 16, 16, 0, 8).trellis_shape
            own = {
                "trellis": torch.randint(-(2**15), 2**15, shape, dtype=torch.int16),
                "tlut": torch.randn(512, 2).half(),
            }
            own |= {"SU": torch.randn(columns).half(), "SV": torch.randn(rows) / 16}
            tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
            rcp = torch.tensor(split * (1 if name.endswith(("o_proj", "down_proj")) else 2))
            layer.weight.data = TrellisLinear.from_qtip(own | {"rcp": rcp}, params).dequantize().detach()
    rewrite(source, tensors, quip_params=params)
    model = load(source, device, torch.float32)
    assert rel(model(TOKENS.to(device)).logits.cpu(), dense(TOKENS).logits) < 1e-4
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(load(tmp_path / "ours", device)(TOKENS.to(device)).logits, model(TOKENS.to(device)).logits)


def test_a_gpt_oss_folder(qkit, device, tmp_path):
    source = save_tiny("gpt_oss", tmp_path, torch.float32)
    dense, tensors = load(source), load_file(source / "model.safetensors")
    for name in [key for key in tensors if key.endswith("_proj")]:
        data, scales = quantize_mx(tensors.pop(name).mT.contiguous())
        tensors |= {f"{name}_blocks": data.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
        dense.get_parameter(name).data = dequantize_mx(data, scales, dtype=torch.float32).mT.contiguous()
    rewrite(source, tensors, quantization_config={"quant_method": "mxfp4"})
    assert rel(load(source, device, torch.float32)(TOKENS.to(device)).logits.cpu(), dense(TOKENS).logits) < 1e-4
    layer = json.loads(qkit("inspect", source, "--json").out)["model.layers.1.mlp.experts.down_proj"]
    assert layer == {"shape": [4, 64, 96], "format": "mxfp4", "bits": 4.25, "error": None, "note": None}


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("bitsandbytes-4bit", "weight.absmax", lambda t: None, "lacks .'absmax'"),
        ("bitsandbytes-4bit", "weight", lambda t: t[1:], "up_proj.weight must have shape"),
        ("bitsandbytes-8bit", "weight_format", lambda t: t + 1, "weight_format must be 0"),
        ("bitsandbytes-8bit", "SCB", lambda t: None, "up_proj.weight"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, name, key, change, message):
    folder, key = shutil.copytree(DATA / name, tmp_path / name), f"model.layers.0.mlp.up_proj.{key}"
    tensors = load_file(DATA / name / "model.safetensors")
    rewrite(folder, {k: t for k, t in (tensors | {key: change(tensors[key])}).items() if t is not None})
    with pytest.raises(ValueError, match=f"is refused: .*{message}"):
        load(folder)


def test_another_method_is_refused(tmp_path):
    source = save_tiny("llama", tmp_path)
    rewrite(source, load_file(source / "model.safetensors"), quantization_config={"quant_method": "gptq"})
    with pytest.raises(ValueError, match="quant_method is 'gptq'"):
        load(source)


@pytest.mark.parametrize(("kind", "form"), [("gpt2", "trellis"), ("mixtral", "nf4"), ("gpt_oss", "mxfp4")])
def test_export_to_dense(qkit, tmp_path, kind, form):
    model = quantize_model(tiny_model(kind), QkitConfig(form, include="*"), calibration=TOKENS)
    model.save_pretrained(tmp_path / "ours")
    qkit("export", tmp_path / "ours", "-o", tmp_path / "plain", "--dense")
    plain, report = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", output_loading_info=True)
    assert not any(report.values())
    assert not hasattr(plain.config, "quantization_config")
    assert rel(plain(TOKENS).logits, model(TOKENS).logits) < 1e-4


@pytest.mark.parametrize("name", ["bitsandbytes-4bit", "bitsandbytes-8bit"])
def test_export_writes_what_bitsandbytes_wrote(qkit, tmp_path, name):
    load(DATA / name).save_pretrained(tmp_path / "ours")
    qkit("export", tmp_path / "ours", "-o", tmp_path / "back")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "back", DATA / name))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    ours, theirs = (
        json.loads((f / "config.json").read_text())["quantization_config"] for f in (tmp_path / "back", DATA / name)
    )
    assert ours.pop("llm_int8_skip_modules") == ["lm_head"]
    assert ours.items() <= theirs.items()


def test_plain_transformers_opens_an_exported_gpt_oss(qkit, tmp_path):
    model = quantize_model(dense := tiny_model("gpt_oss").bfloat16(), QkitConfig("mxfp4"))
    dense.save_pretrained(tmp_path / "ours")
    assert "4 layers stay packed, and 8 were decoded" in qkit("export", tmp_path / "ours", "-o", tmp_path / "plain").out
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")  # which decodes them, having no kernels here
    want = with_decoded_weights(tiny_model("gpt_oss").bfloat16(), model)
    torch.testing.assert_close(plain.state_dict(), want.state_dict(), rtol=0, atol=0, check_device=False)


def test_an_export_that_has_no_packed_form_is_refused(qkit, llama, tmp_path):
    with pytest.raises(SystemExit, match="no packed form for this model in trellis: export it with --dense"):
        qkit("export", DATA / "checkpoint-v1", "-o", tmp_path / "out")
    with pytest.raises(SystemExit, match="must be quantized to be exported"):
        qkit("export", llama, "-o", tmp_path / "out")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_bitsandbytes_export_computes_in_the_models_dtype(qkit, tmp_path, dtype):
    qkit("quantize", save_tiny("llama", tmp_path, getattr(torch, dtype)), "-o", tmp_path / "ours", "--format", "nf4")
    qkit("export", tmp_path / "ours", "-o", tmp_path / "back")
    assert (
        json.loads((tmp_path / "back/config.json").read_text())["quantization_config"]["bnb_4bit_compute_dtype"]
        == dtype
    )


def as_bitsandbytes(folder, nested):
    """Packs each matrix of the blocks under its stored name. Returns the dense model with the decoded weights."""
    decoded, packed = load_file(folder / "model.safetensors"), {}
    for name in [name for name, t in decoded.items() if t.dim() == 2 and ".layers." in name and "gate.w" not in name]:
        packed[name], state = quantize_nf4(decoded[name], compress_statistics=nested)
        packed |= {f"{name}.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
        decoded[name] = dequantize_4bit(packed[name], state)
    save_file(decoded := {key: t.clone() for key, t in decoded.items()}, folder / "model.safetensors", {"format": "pt"})
    dense = copy.deepcopy(load(folder))
    rewrite(folder, decoded | packed, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    return dense


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_bitsandbytes_experts_that_were_stored_one_by_one(kind, nested, device, tmp_path):
    many = {"num_local_experts": 11} if kind == "mixtral" else {}  # 10 sorts before 2
    dense = as_bitsandbytes(save_tiny(kind, tmp_path, torch.float32, **many), nested)
    model = load(tmp_path, device, torch.float32)
    assert "model.layers.1.mlp.experts.gate_up_proj" in packed_parts(model)
    assert rel(model(TOKENS.to(device)).logits.cpu(), dense(TOKENS).logits) < 1e-4


def test_the_language_model_in_a_bitsandbytes_folder_with_a_vision_tower(tmp_path):
    text = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    dense, model = as_bitsandbytes(tmp_path, nested=False), load(tmp_path)
    assert len(packed_parts(model)) == 7
    assert rel(model(TOKENS).logits, dense(TOKENS).logits) < 1e-4

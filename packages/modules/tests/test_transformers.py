"""`quantize_model`, and the ordinary calls of transformers."""

import copy

import pytest
import torch
from qkit_modules import (
    Experts,
    Gate,
    Linear4bit,
    MXFP4Linear,
    QkitConfig,
    TrellisFormat,
    TrellisLinear,
    load,
    quantize_model,
)
from qkit_modules.hf.swap import packed_parts
from safetensors.torch import load_file, save_file
from tiny import rel, save_tiny, tiny_model, tiny_tokenizer, with_decoded_weights
from transformers import (
    AutoModelForCausalLM,
    pipeline,
)

TOKENS = torch.arange(3, 27).view(2, 12)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *[(kind, "nf4") for kind in ("llama", "gpt2", "mixtral", "deepseek_v3")],
        *[(kind, "mxfp4") for kind in ("qwen3", "gpt2", "qwen3_moe", "gpt_oss")],
        *[(kind, "trellis") for kind in ("gpt_neox", "gpt_oss")],
        ("gemma3_text", "int8"),
        ("gpt_oss", "fp4"),
    ],
)
def test_quantize_save_and_open_again(kind, form, device, tmp_path):
    dense, tokens = tiny_model(kind).to(device), TOKENS.to(device)
    model = quantize_model(
        copy.deepcopy(dense), QkitConfig(form, effort="fast"), calibration=torch.randint(256, (4, 64))
    )
    logits = model(tokens).logits
    assert rel(logits, dense(tokens).logits) > 1e-3
    assert rel(logits, with_decoded_weights(dense, model)(tokens).logits) < (3e-2 if form == "int8" else 1e-4)
    assert all(isinstance(m.activation, Gate) for m in model.modules() if isinstance(m, Experts))

    model.save_pretrained(tmp_path, max_shard_size="60KB")
    for again in (AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device), load(tmp_path, device)):
        assert torch.equal(again(tokens).logits, logits)
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(*(each.generate(tokens[:1], max_new_tokens=3, do_sample=False) for each in (again, model)))


def test_an_activation_that_no_kernel_has(device):
    dense, tokens = tiny_model("mixtral", hidden_act="gelu").to(device), TOKENS.to(device)
    model = copy.deepcopy(quantize_model(copy.deepcopy(dense), QkitConfig("mxfp4")))
    assert not isinstance(model.model.layers[0].mlp.experts.activation, Gate)
    assert rel(model(tokens).logits, with_decoded_weights(dense, model)(tokens).logits) < 1e-4


def test_a_config_quantizes_while_loading_with_a_format_for_each_layer(llama, device, tmp_path):
    rules = [
        {"match": "mlp", "format": "nf4"},
        {"match": "lm_head", "format": "mxfp4"},
        {"match": "1.mlp", "skip": True},
    ]
    config = QkitConfig(bits=3, effort="fast", exclude="o_proj", layers=rules)
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=config, device_map=device)
    first, second = model.model.layers
    layers = first.self_attn.q_proj, first.self_attn.o_proj, first.mlp.up_proj, second.mlp.up_proj, model.lm_head
    assert [type(layer) for layer in layers] == [
        TrellisLinear,
        torch.nn.Linear,
        Linear4bit,
        torch.nn.Linear,
        MXFP4Linear,
    ]
    assert first.self_attn.q_proj.format.spec.code.K == 3

    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    talk = pipeline("text-generation", tmp_path, device=device)
    assert torch.equal(talk.model(TOKENS.to(device)).logits, model(TOKENS.to(device)).logits)
    assert talk("the", max_new_tokens=3)[0]["generated_text"].startswith("the")


def offloaded(folder, device, place):
    places = dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), device
    )
    options = {"device_map": places | {"model.layers.1": place}, "offload_folder": folder / "offload"}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("form", ["trellis", "nf4", "mxfp4", "int8"])
@pytest.mark.parametrize("place", ["disk", "cpu"])
def test_an_offloaded_block_leaves_with_its_packed_weights(form, place, device, tmp_path):
    if place == device:
        pytest.skip("nothing is offloaded")
    dense, tokens = tiny_model("qwen2" if form == "int8" else "mixtral").to(device), TOKENS.to(device)
    model = quantize_model(copy.deepcopy(dense), QkitConfig(form, effort="fast"), calibration=TOKENS)
    model.save_pretrained(tmp_path)
    again = offloaded(tmp_path, device, place)
    for _ in range(2):
        assert all(tensor.is_meta for tensor in again.model.layers[1].state_dict().values())
        assert rel(again(tokens).logits, model(tokens).logits) < 1e-6
    again.dequantize()
    assert not packed_parts(again)
    assert rel(again(tokens).logits, with_decoded_weights(dense, model)(tokens).logits) < 1e-5


@pytest.mark.parametrize("kind", ["gpt2", "deepseek_v3"])
def test_a_dequantized_model_trains_like_its_twin(kind, device):
    model, tokens = quantize_model(tiny_model(kind).to(device), QkitConfig("nf4")), TOKENS.to(device)
    pair = with_decoded_weights(tiny_model(kind).to(device), model), model.dequantize()
    for each in pair:
        each(tokens, labels=tokens).loss.backward()
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in pair]
    assert all(gradient is not None for gradient in gradients[1].values())
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_dequantizing_to_another_dtype_rounds_only_what_loading_would(tmp_path):
    model = quantize_model(tiny_model("deepseek_v3"), QkitConfig("nf4"))
    model.model.layers[1].mlp.gate.e_score_correction_bias += 7.001
    copy.deepcopy(model).dequantize().save_pretrained(tmp_path)
    pair = model.dequantize(torch.bfloat16), AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(*(each.state_dict() | dict(each.named_buffers()) for each in pair), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "form"), [("qwen2", "trellis"), ("gpt2", "int8"), ("gpt_oss", "mxfp4")])
def test_packed_weights_count_as_the_parameters_that_they_stand_for(kind, form):
    dense = tiny_model(kind)
    model = quantize_model(copy.deepcopy(dense), QkitConfig(form), calibration=TOKENS)
    for options in {}, {"exclude_embeddings": True}:
        assert model.num_parameters(**options) == dense.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters() if p.requires_grad)


def test_a_config_that_other_models_share_is_left_alone():
    config = tiny_model("llama").config
    before, model = config.to_dict(), AutoModelForCausalLM.from_config(config)
    assert model.config is config
    quantize_model(model, QkitConfig("nf4", include="*"))
    assert config.to_dict() == before
    assert model.model.layers[0].self_attn.config is model.config
    assert not model.config.tie_word_embeddings


def test_from_pretrained_refuses_a_missing_tensor(tmp_path):
    quantize_model(tiny_model("llama"), QkitConfig("nf4")).save_pretrained(tmp_path)
    tensors = {key: t.clone() for key, t in load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.absmax"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"up_proj\.absmax is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_jobs_take_the_byte_sum_code_unless_they_ask_for_lattice(llama, qkit, tmp_path):
    def codes(model):
        return {
            model.model.layers[0].get_submodule(name).format.spec.code.decode_mode
            for name in ("mlp.up_proj", "self_attn.q_proj")
        }

    for settings, want in (
        ({}, {"bytesum"}),
        ({"code": "lattice", "bits": 2.5}, {"lattice"}),
        ({"layers": [{"match": "mlp", "code": "lattice"}]}, {"bytesum", "lattice"}),
    ):
        assert codes(quantize_model(load(llama), QkitConfig(**settings), calibration=torch.arange(64)[None])) == want
    qkit(
        "quantize", llama, "-o", tmp_path / "out", "--code", "lattice", "--effort", "fast", "--calibration-tokens", 512
    )
    assert codes(load(tmp_path / "out")) == {"lattice"}
    assert TrellisFormat.plan((64, 64), 4, "fast").spec.code.decode_mode == "lattice"
    for settings, message in (
        ({"code": "hyb"}, "code must be one of bytesum, lattice, got 'hyb'"),
        ({"format": "nf4", "code": "lattice"}, "code is only for a format that has codes.* got 'lattice' for nf4"),
    ):
        with pytest.raises(ValueError, match=message):
            QkitConfig(**settings)


def test_what_cannot_be_done_is_refused_and_changes_nothing(tmp_path):
    model = tiny_model("llama")
    before = copy.deepcopy(model.state_dict())
    for message, call in {
        "tokenizer must be given": lambda: quantize_model(model),
        "calibration must be token ids": lambda: quantize_model(model, calibration=torch.ones(4)),
        "'attention' matches none": lambda: quantize_model(model, QkitConfig("nf4", include="attention")),
        "format must be one of": lambda: QkitConfig(layers=[{"match": "mlp", "format": "gguf"}]),
        "may have match, format, bits, effort, skip, code, got 'bit'": lambda: QkitConfig(
            layers=[{"match": "a", "bit": 2}]
        ),
        "already quantized": lambda: quantize_model(
            quantize_model(load(save_tiny("gpt2", tmp_path)), QkitConfig("fp4"))
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

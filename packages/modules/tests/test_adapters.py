"""LoRA on packed experts, and `--adapter`."""

import json

import pytest
import torch
from qkit_modules import Decoder, QkitConfig, load, quantize_model
from qkit_modules.hf.swap import packed_parts
from safetensors.torch import load_file
from tiny import TEMPLATE, rel, save_tiny, tiny_model, with_decoded_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

peft = pytest.importorskip("peft", "0.22")

TOKENS = torch.arange(8, 32).view(2, 12)
USUAL = {"target_modules": [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
NF4 = "--format", "nf4", "--embedding-bits", 16, "--head-bits", 16


def adapted(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += torch.randn_like(parameter) / 20
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "format", "targets"),
    [
        ("qwen3_moe", "trellis", USUAL),
        ("deepseek_v3", "nf4", USUAL),
        ("gpt_oss", "mxfp4", STACKS),
        ("llama4_text", "nf4", STACKS),
    ],
)
def test_lora_on_packed_experts_is_pefts_on_dense_ones(kind, format, targets, device, tmp_path):
    packed = quantize_model(tiny_model(kind), QkitConfig(format), calibration=TOKENS)
    packed.save_pretrained(tmp_path / "packed")
    dense = adapted(with_decoded_weights(tiny_model(kind), packed), **targets).to(device)
    dense.save_pretrained(tmp_path / "adapter")
    tokens, plain = TOKENS.to(device), packed.to(device)(TOKENS.to(device)).logits
    ours = peft.PeftModel.from_pretrained(packed, tmp_path / "adapter", is_trainable=True).eval()
    for model in ours, dense:
        (output := model(tokens, labels=tokens)).loss.backward()
    want = output.logits
    assert rel(ours(tokens).logits, want) < 1e-4 < 0.02 < rel(plain, want)
    got, exact = ({name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in (ours, dense))
    assert any(".experts." in name for name in got)
    torch.testing.assert_close(got, exact, rtol=1e-3, atol=1e-5)
    with ours.disable_adapter():
        assert rel(ours(tokens).logits, plain) < 1e-6

    fresh = adapted(load(tmp_path / "packed", device, torch.float32), **targets)
    fresh.save_pretrained(tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(dense.unload(), tmp_path / "ours")
    assert rel(fresh(tokens).logits, theirs(tokens).logits) < 1e-4
    ours.merge_adapter()
    assert rel(ours(tokens).logits, want) < 1e-4
    ours.unmerge_adapter()
    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert rel(load(tmp_path / "merged", device, torch.float32)(tokens).logits, want) < 1e-4


CASES = {
    "qwen3_moe": USUAL,
    "llama": {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head", "norm"], "use_rslora": True},
    "gpt2": {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"},
    "qwen3_5": {"target_modules": ["q_proj", "in_proj_qkv"]},
}


@pytest.mark.filterwarnings("ignore:.*tie", "ignore:.*save_embedding_layers")
@pytest.mark.parametrize("kind", CASES)
def test_every_command_takes_an_adapter(kind, qkit, text, tmp_path):
    source, packed, adapter = (
        save_tiny(kind, tmp_path / "source", torch.float32),
        tmp_path / "packed",
        tmp_path / "adapter",
    )
    qkit("quantize", source, "-o", packed, *NF4)
    adapted(load(source), **CASES[kind]).save_pretrained(adapter)
    (tokenizer := AutoTokenizer.from_pretrained(source)).chat_template = TEMPLATE
    tokenizer.save_pretrained(adapter)
    for base in source, packed:
        want = peft.PeftModel.from_pretrained(load(base), adapter)(input_ids=TOKENS).logits
        assert rel(load(base)(TOKENS).logits, want) > 0.02
        qkit("export", base, "-o", merged := tmp_path / f"{base.name}-merged", "--adapter", adapter)
        assert rel(load(merged)(TOKENS).logits, want) < 1e-4
        assert (merged / "chat_template.jinja").read_text() == TEMPLATE
        assert load_file(merged / "model.safetensors").keys() - {"lm_head.weight"} == load_file(
            source / "model.safetensors"
        ).keys() - {"lm_head.weight"}
        qkit("quantize", base, "-o", tmp_path / "at-once", "--adapter", adapter, "--overwrite", *NF4)
        qkit("quantize", merged, "-o", tmp_path / "in-two", "--overwrite", *NF4)
        assert torch.equal(*(load(tmp_path / name)(TOKENS).logits for name in ("at-once", "in-two")))
    short = "--max-new-tokens", 6, "--device", "cpu"
    assert qkit("generate", packed, "--adapter", adapter, *short).out == qkit("generate", merged, *short).out
    scoring = "--reference", merged, "--text", text, "--windows", 1, "--no-chat", "--json"
    assert json.loads(qkit("eval", packed, "--adapter", adapter, *scoring).out)["kl"] < 1e-6


def test_merging_keeps_the_sources_dtype_and_refuses_another_models_adapter(qkit, llama, tmp_path):
    adapted(tiny_model("llama"), target_modules=["q_proj"], use_dora=True).save_pretrained(tmp_path / "adapter")
    qkit("export", llama, "-o", tmp_path / "merged", "--adapter", tmp_path / "adapter")
    want = peft.PeftModel.from_pretrained(load(llama), tmp_path / "adapter").merge_and_unload().bfloat16()
    got = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
    assert got.lm_head.weight is got.model.embed_tokens.weight
    for changes, message in [
        ({"num_hidden_layers": 3}, "has no place"),
        ({"num_hidden_layers": 1}, "is missing"),
        ({"hidden_size": 32}, "has another shape"),
    ]:
        adapted(tiny_model("llama", **changes), target_modules=["q_proj"]).save_pretrained(tmp_path / "other")
        for command in ("generate",), ("export", "-o", tmp_path / "no"), ("quantize", "-o", tmp_path / "no"):
            with pytest.raises(SystemExit, match=f"does not fit this model: .*q_proj.* {message}"):
                qkit(command[0], llama, *command[1:], "--adapter", tmp_path / "other")
    with pytest.raises(SystemExit, match=r"must be a folder with an adapter_config\.json"):
        qkit("generate", llama, "--adapter", llama)
    assert not (tmp_path / "no").exists()


def test_decoder_takes_a_model_as_a_trainer_leaves_it(device, tmp_path):
    from transformers import Trainer, TrainingArguments

    model = quantize_model(tiny_model("qwen3_moe"), QkitConfig("nf4")).to(device)
    model = adapted(peft.prepare_model_for_kbit_training(model), **USUAL)
    model(TOKENS.to(device), output_router_logits=True)
    settings = {"max_steps": 1, "gradient_checkpointing": True, "use_cpu": device == "cpu", "save_strategy": "no"}
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    Trainer(model, TrainingArguments(tmp_path, **settings), train_dataset=data).train()
    tokens = (decoder := Decoder(model)).generate(TOKENS.to(device), max_new_tokens=4)
    assert decoder._kept
    assert model.training
    assert torch.equal(tokens, model.eval().generate(input_ids=TOKENS.to(device), max_new_tokens=4))
    assert any(name.endswith("gate_up_proj") for name in packed_parts(model))

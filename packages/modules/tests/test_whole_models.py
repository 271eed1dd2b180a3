"""A model keeps its class, its towers and its tensors' names, and experts are packed however it holds them."""

import json
import re

import pytest
import torch
import transformers
from qkit_modules import QkitConfig, TrellisFormat, load, quantize_model
from qkit_modules.cli.terminal import printable
from qkit_modules.hf.swap import packed_parts
from safetensors.torch import load_file, save_file
from tiny import rel, save_tiny, tiny_model, tiny_tokenizer, with_decoded_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TOKENS = torch.arange(8, 32).view(2, 12)
NF4 = "--format", "nf4", "--embedding-bits", 16, "--head-bits", 16


def shapes_in(folder):
    return {key: (t.shape, t.dtype) for key, t in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize(
    "kind", ["gemma3", "gemma4", "llama4", "mistral3", "qwen2_5_vl", "qwen3_5_moe", "qwen3_vl_moe"]
)
def test_a_vision_model_stays_whole(kind, qkit, tmp_path):
    source, packed, dense = save_tiny(kind, tmp_path / "source", torch.float32), tmp_path / "packed", tmp_path / "dense"
    (source / "preprocessor_config.json").write_text("{}")
    calibrated = "--calibration-tokens", 256, "--bits", 3, "--effort", "fast"
    report = qkit("quantize", source, "-o", packed, *calibrated if kind in ("llama4", "gemma4") else NF4).out
    assert "outside the decoder blocks" in report
    model, original = load(packed), load(source)
    assert type(model) is type(original) is type(tiny_model(kind))
    assert all("language_model" in name or name == "lm_head" for name in packed_parts(model))
    assert not [name for name, p in model.named_parameters() if p.dim() == 3 and "experts" in name]
    want = with_decoded_weights(original, model)(TOKENS).logits
    qkit("export", packed, "-o", dense, "--dense")
    assert shapes_in(dense) == shapes_in(source)
    for folder in packed, dense:
        assert json.loads((folder / "config.json").read_text())["architectures"] == [type(model).__name__]
        assert (folder / "preprocessor_config.json").exists()
        assert rel(AutoModelForImageTextToText.from_pretrained(folder)(TOKENS).logits, want) < 1e-4
    assert rel(model(TOKENS).logits, want) < 1e-4
    if kind in ("gemma3", "llama4", "qwen3_5_moe"):  # of which the last two become their text part
        assert rel(AutoModelForCausalLM.from_pretrained(packed)(TOKENS).logits, want) < 1e-4


@pytest.mark.parametrize("kind", ["mixtral", "gpt2", "gemma3"])
def test_an_export_has_the_sources_names_in_whichever_form_that_was_saved(kind, qkit, tmp_path):
    source = save_tiny(kind, tmp_path / "source")
    tensors = {
        key.removeprefix("transformer."): t.clone() for key, t in tiny_model(kind).bfloat16().state_dict().items()
    }
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    qkit("quantize", source, "-o", tmp_path / "packed", *NF4)
    qkit("export", tmp_path / "packed", "-o", tmp_path / "dense", "--dense")
    assert shapes_in(tmp_path / "dense") == shapes_in(source)
    assert rel(load(tmp_path / "dense")(TOKENS).logits, load(tmp_path / "packed")(TOKENS).logits) < 2e-2


@pytest.mark.parametrize("format", ["nf4", "trellis"])
def test_a_tower_is_packed_if_a_pattern_names_it(format, qkit, tmp_path):
    source = save_tiny("llava", tmp_path / "source", torch.float32)
    options = "--include", "vision_tower", "--include", "down_proj", "--calibration-tokens", 256
    qkit("quantize", source, "-o", tmp_path / "packed", "--format", format, *options)
    model = load(tmp_path / "packed")
    assert sum("vision_tower" in name for name in packed_parts(model)) == 6
    inputs = {"input_ids": torch.tensor([[9, 5, 5, 5, 5, 9]]), "pixel_values": torch.randn(1, 3, 28, 28)}
    assert rel(model(**inputs).logits, with_decoded_weights(load(source), model)(**inputs).logits) < 1e-4


def test_from_pretrained_quantizes_a_vision_model(tmp_path):
    source = save_tiny("qwen3_5", tmp_path / "source", torch.float32)
    model = AutoModelForImageTextToText.from_pretrained(source, quantization_config=QkitConfig("nf4"))
    model.save_pretrained(tmp_path / "packed")
    want = with_decoded_weights(load(source), model)(TOKENS).logits
    assert rel(load(tmp_path / "packed")(TOKENS).logits, want) < 1e-4 < rel(load(source)(TOKENS).logits, want)


def test_a_tower_layer_whose_weight_the_model_reads_stays_dense():
    model = quantize_model(tiny_model("gemma3"), QkitConfig("nf4", include="vision_tower"))
    assert "model.vision_tower.head.mlp.fc1" in packed_parts(model)
    assert "model.vision_tower.head.attention.out_proj" not in packed_parts(model)
    assert model.model.vision_tower(torch.randn(1, 3, 28, 28)).pooler_output.isfinite().all()


LAYOUTS = {
    "llama4_text": {},
    "jetmoe": {"kv_channels": 32, "num_local_experts": 4, "num_attention_heads": 4},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4},
        "attn_config": {"clip_qkv": 8, "rope_theta": 100.0},
        "d_model": 64,
    },
    "ergo": {
        "shared_intermediate_size": 64,
        "num_dense_blocks": 0,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
}


@pytest.mark.parametrize(
    "options", [NF4, ("--effort", "best", "--calibration-tokens", 256, "--bits", 2.5)], ids=["nf4", "trellis"]
)
@pytest.mark.filterwarnings("ignore:.*has no static cache")
@pytest.mark.parametrize("kind", LAYOUTS)
def test_every_layout_of_experts_is_packed(kind, options, qkit, tmp_path, monkeypatch):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    monkeypatch.setattr("qkit_modules.formats.trellis.TrellisFormat.plan", quick_plan())
    source = save_tiny(kind, tmp_path / "source", torch.float32, **LAYOUTS[kind] | {"num_hidden_layers": 1})
    qkit("quantize", source, "-o", tmp_path / "packed", *options)
    model = load(tmp_path / "packed")
    assert not [name for name, p in model.named_parameters() if re.search("expert|_linear", name) and p.numel() > 1000]
    qkit("export", tmp_path / "packed", "-o", tmp_path / "dense", "--dense")
    assert shapes_in(tmp_path / "dense") == shapes_in(source)
    want, opened = load(tmp_path / "dense")(TOKENS).logits, AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    assert rel(want, load(source)(TOKENS).logits) < 0.6
    assert rel(model(TOKENS).logits, want) < 1e-4
    assert rel(opened(TOKENS).logits, want) < 1e-4
    assert rel(opened.dequantize()(TOKENS).logits, want) < 1e-4
    layers = json.loads(qkit("inspect", tmp_path / "packed", "--json").out).values()
    assert {each["format"] for each in layers if len(each["shape"]) == 3} == {"nf4" if options is NF4 else "trellis"}


def quick_plan():
    """The short trellis, also at the best effort."""
    plan = TrellisFormat.plan
    return lambda shape, bits, _, *code: plan(shape, bits, "fast", *code)


def test_a_command_that_needs_a_causal_model_refuses_others_at_once(qkit, text, tmp_path):
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 8}
    whisper = transformers.WhisperForConditionalGeneration(AutoConfig.for_model("whisper", **sizes))
    classifier = transformers.LlamaForSequenceClassification(tiny_model("llama").config)
    for model in whisper, classifier:
        model.save_pretrained(source := tmp_path / type(model).__name__)
        tiny_tokenizer().save_pretrained(source)
        assert type(load(source)) is type(model)
        for command in ("quantize", "-o", tmp_path / "out", *NF4), ("generate",), ("eval", "--text", text):
            with pytest.raises(SystemExit, match=f"causal language model for `qkit {command[0]}`, got a {source.name}"):
                qkit(command[0], source, *command[1:])
    assert not list(tmp_path.glob("*out*"))


def test_generating_from_a_picture(qkit, llama, tmp_path):
    image = pytest.importorskip("PIL.Image")
    source, tokenizer = save_tiny("llava", tmp_path / "source", vocab_size=259), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    (config := AutoConfig.from_pretrained(source)).image_token_id = 258
    config.save_pretrained(source)
    template = "{% for p in messages[0].content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}:"
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    processor = transformers.LlavaProcessor(pictures, tokenizer, 14, "default", template, num_additional_image_tokens=1)
    processor.save_pretrained(source)
    qkit("quantize", source, "-o", packed := tmp_path / "packed", *NF4)
    answers = set()
    for colour in "red", "blue":
        (picture := image.new("RGB", (40, 30), colour)).save(path := tmp_path / f"{colour}.png")
        inputs = processor(picture, "<image>What?:", return_tensors="pt")
        tokens = load(packed).generate(**inputs, max_new_tokens=8)[0, -8:]
        answer = qkit("generate", packed, "What?", "--image", path, "--max-new-tokens", 8, "--device", "cpu").out
        assert answer == printable(tokenizer.decode(tokens, skip_special_tokens=True)) + "\n"
        answers.add(answer)
    assert len(answers) == 2
    with pytest.raises(SystemExit, match=r"config.json' must be a picture"):
        qkit("generate", packed, "--image", packed / "config.json")
    with pytest.raises(SystemExit, match="needs a model with a vision tower"):
        qkit("generate", llama, "--image", path)

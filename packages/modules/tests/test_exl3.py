"""EXL3's folders. Those in data/foreign hold random bits, and have their logits for the tokens 3 to 14 beside them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from qkit_codebooks import from_exl3
from qkit_modules import Decoder, Exl3Format, load
from qkit_modules.hf.swap import packed_parts
from safetensors.torch import load_file, save_file
from tiny import rel, save_tiny, tiny_tokenizer
from transformers import AutoModelForCausalLM

DATA, TOKENS = Path(__file__).parent / "data" / "foreign", torch.arange(3, 15)[None]
DOWN, MUL1 = "model.layers.0.mlp.down_proj.", torch.tensor(0x83DCD12D - 2**32, dtype=torch.int32)


def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


@pytest.mark.parametrize("codebook", ["3inst", "mcg", "mul1"])
def test_each_codebook_gives_its_golden_logits_and_stays_packed(codebook, qkit, device, tmp_path):
    folder, want = DATA / f"exl3-{codebook}", load_file(DATA / "logits.safetensors")[f"exl3-{codebook}"].view(1, 12, -1)
    opened = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device)
    opened.save_pretrained(tmp_path / "ours")
    for model in load(folder, device, torch.float32), opened, load(tmp_path / "ours", device, torch.float32):
        assert len(packed_parts(model)) == 8
        assert rel(logits(model), want) < 1e-3  # the products may leave `mul1` unrounded, by 2e-4 of a weight
    words = [t for key, t in load_file(folder / "model.safetensors").items() if key.endswith("trellis")]
    assert sum(module.weight.nbytes for module, _ in packed_parts(model).values()) == sum(t.nbytes for t in words)
    assert rel(logits(opened.dequantize()), want) < 1e-5
    qkit("export", folder, "-o", tmp_path / "dense", "--dense")
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(
        dense.state_dict(), load(folder).dequantize().to(dense.dtype).state_dict(), rtol=0, atol=0
    )
    assert json.loads(qkit("inspect", folder, "--json").out)["lm_head"]["format"] == "exl3"
    tiny_tokenizer().save_pretrained(tmp_path / "words")
    assert qkit("generate", folder, "!", "--max-new-tokens", 3, "--tokenizer", tmp_path / "words").out


def changed(folder, **tensors):
    """A tensor of None is removed."""
    shutil.copytree(DATA / "exl3-mul1", folder)
    found = load_file(folder / "model.safetensors") | {DOWN + key: tensor for key, tensor in tensors.items()}
    save_file({key: t for key, t in found.items() if t is not None}, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_old_sign_vectors(tmp_path):
    words, signs = torch.zeros(16, dtype=torch.int16), torch.ones(256, dtype=torch.float16)
    words[2], signs[[32, 47]] = 1 - 2**15, -1
    old, new = changed(tmp_path / "old", suh=None, su=words), changed(tmp_path / "new", suh=signs)
    assert torch.equal(logits(load(old)), logits(load(new)))


@pytest.mark.parametrize("opener", [load, AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"mul1": MUL1 + 2}, "mul1 must be the only codebook, and the int32"),
        ({"mcg": torch.tensor(0xCBAC1FED - 2**32, dtype=torch.int32)}, "must be the only codebook"),
        ({"mul1": None, "trellis": torch.zeros(16, 8, 40, dtype=torch.int16)}, "bits of codebook '3inst' .* got 2.5"),
        ({"trellis": torch.zeros(16, 8, 144, dtype=torch.int16)}, "bits of codebook 'mul1' .* got 9"),
        ({"trellis": torch.zeros(15, 8, 32, dtype=torch.int16)}, "whole blocks of 128"),
        ({"trellis": torch.zeros(16, 8, 32, dtype=torch.int32)}, "trellis must be torch.int16"),
        ({"trellis": torch.zeros(8, 8, 32, dtype=torch.int16), "suh": torch.ones(128)}, r"has shape \[128, 256\]"),
        ({"trellis": None}, "down_proj"),
        ({"svh": None}, "svh is missing"),
        ({"suh": torch.full((256,), torch.nan)}, "must be finite"),
        ({"mul2": MUL1}, "mul2 is not a tensor of this model"),
    ],
)
def test_damage_is_refused(opener, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        opener(changed(tmp_path / "model", **tensors))


def with_random_bits(kind, folder, widths, **changes):
    """As exllamav3 would lay it out. Returns that, and the dense model whose weights each matrix alone decodes to."""
    dense = save_tiny(kind, folder / "dense", torch.float32, num_hidden_layers=1, **changes)
    tensors, packed = load_file(dense / "model.safetensors"), {}
    for i, key in enumerate(
        sorted(key for key, t in tensors.items() if t.dim() == 2 and ".layers." in key and len(t) > 8)
    ):
        format, at = Exl3Format.plan(tensors[key].shape, widths[i % len(widths)], "fast"), key.removesuffix("weight")
        (outputs, inputs), (rows, columns) = format.spec.padded_shape, format.shape
        words = torch.randint(-(2**15), 2**15, (inputs // 16, outputs // 16, format.spec.trellis_shape[1])).short()
        suh, svh = (torch.randn(inputs) / 10).half(), torch.randn(outputs).half()
        packed |= {key: None, f"{at}trellis": words, f"{at}suh": suh, f"{at}svh": svh, f"{at}mul1": MUL1.clone()}
        if f"{at}bias" in tensors:
            packed[f"{at}bias"] = torch.cat([tensors[f"{at}bias"], torch.ones(outputs - rows)])
        tensors[key] = format.dequantize(
            {"weight": from_exl3(words, format.spec), "SU": suh[:columns], "SV": svh[:rows]}
        )
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    shutil.copytree(dense, theirs := folder / "exl3")
    save_file(
        {key: t for key, t in (tensors | packed).items() if t is not None},
        theirs / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((dense / "config.json").read_text()) | {"quantization_config": {"quant_method": "exl3"}}
    (theirs / "config.json").write_text(json.dumps(config))
    return theirs, dense


@pytest.mark.parametrize(("kind", "widths"), [("qwen2", [3.5, 2]), ("mixtral", [2, 3, 2.5]), ("qwen3_moe", [1, 1.5])])
def test_padded_layers_and_experts_of_mixed_widths_run_and_train(kind, widths, qkit, device, tmp_path):
    peft = pytest.importorskip("peft", "0.22")
    theirs, dense = with_random_bits(kind, tmp_path, widths)
    model, want = load(theirs, device, torch.float32), logits(load(dense))
    model.save_pretrained(tmp_path / "ours")
    qkit("export", theirs, "-o", tmp_path / "decoded", "--dense")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path / "decoded", dense)))
    for each in model, load(tmp_path / "ours"), AutoModelForCausalLM.from_pretrained(theirs):
        assert rel(logits(each), want) < 2e-3
    tokens, decoder = TOKENS.to(device), Decoder(model)
    assert torch.equal(decoder.generate(tokens, max_new_tokens=3), model.generate(tokens, max_new_tokens=3))
    assert decoder._kept
    gradients = []
    for each in model, load(dense, device, torch.float32):
        torch.manual_seed(0)
        stacks = {"target_parameters": ["experts.down_proj"]} if kind != "qwen2" else {}
        tuned = peft.get_peft_model(each, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, **stacks))
        tuned(tokens, labels=tokens).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad]))
    assert rel(*gradients) < 5e-3


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        pytest.param("qwen2", {"tie_word_embeddings": True}, ("--size", "230KB"), marks=pytest.mark.slow),
        ("mixtral", {"intermediate_size": 128, "num_local_experts": 2}, ("--bits", 4)),
        (
            "qwen3_5_moe",
            {"layer_types": ["full_attention"], "num_experts": 2, "moe_intermediate_size": 96},
            ("--bits", 4, "--exclude", "lm_head"),
        ),
    ],
)
def test_writing(kind, changes, options, qkit, tmp_path):
    source = save_tiny(kind, tmp_path / "source", num_hidden_layers=1, hidden_size=128, **changes)
    qkit("quantize", source, "-o", out := tmp_path / "out", "--format", "exl3", "--calibration-tokens", 256, *options)
    config, stored = json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors")
    assert config["quantization_config"]["quant_method"] == "exl3"
    assert "--size" not in options or (out / "model.safetensors").stat().st_size <= 230_000
    layers = {key.removesuffix("trellis") for key in stored if key.endswith("trellis")}
    assert ("lm_head." in layers) == ("--exclude" not in options)
    assert {f"{at}weight" for at in layers} - load_file(source / "model.safetensors").keys() <= {"lm_head.weight"}
    for at in layers:
        inputs, outputs, _ = stored[f"{at}trellis"].shape
        scales = [(stored[at + key].dtype, len(stored[at + key])) for key in ("suh", "svh")]
        assert scales == [(torch.float16, 16 * inputs), (torch.float16, 16 * outputs)]
        assert torch.equal(stored[f"{at}mul1"], MUL1)
    assert any(key.endswith("embed_tokens.weight") for key in stored)
    assert rel(logits(load(out)), logits(load(source))) < 0.25
    assert "matches its checksum" in qkit("inspect", out, "--verify").out


def test_what_its_files_cannot_hold_is_refused(qkit, llama, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('[[layers]]\nmatch = "mlp"\nformat = "nf4"')
    oss = save_tiny("gpt_oss", tmp_path / "oss", hidden_size=128, intermediate_size=128)
    for message, arguments in {
        "embedding_bits must be 16 for format 'exl3', got 4": (llama, "--embedding-bits", 4),
        "every rule must have that format, got 'nf4'": (llama, "--recipe", recipe),
        "must be plain experts with no bias": (oss,),
    }.items():
        with pytest.raises(SystemExit, match=message):
            qkit("quantize", *arguments, "-o", tmp_path / "out", "--format", "exl3")

"""Packed embeddings and heads: what is packed, what it computes, and what other libraries do with it."""

import copy
import json

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qkit_modules import Decoder, NF4Format, QkitConfig, QuantizedEmbedding, TrellisFormat, load, quantize_model
from qkit_modules.evaluation.perplexity import evaluate
from qkit_modules.formats import trellis
from qkit_modules.hf.swap import packed_formats
from qkit_modules.layers import TiedHead
from qkit_modules.quantize.job import Job, write_checkpoint
from qkit_modules.quantize.plan import plan_model
from qkit_modules.quantize.recipe import Recipe
from safetensors.torch import load_file
from tiny import rel, save_tiny, tiny_model, with_decoded_weights
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

TOKENS = torch.randint(258, (2, 12), generator=torch.Generator().manual_seed(0))
TABLE, AUTO = "model.embed_tokens", {"embedding_bits": "auto", "head_bits": "auto"}


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu()


@pytest.fixture(scope="module")
def folders(tmp_path_factory, text, device):
    """A source, and what the command makes of it by default."""
    made = {}

    def make(kind):
        if kind not in made:
            source = save_tiny(kind, tmp_path_factory.mktemp(kind) / "source")
            job = Job(str(source), source.parent / "out", effort="fast", calibration=text, device=device)
            made[kind] = source, write_checkpoint(job, lambda *_: None).folder
        return made[kind]

    return make


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 150), st.integers(1, 8), st.sampled_from([(), (0,), (5,), (2, 3)]))
def test_a_lookup_and_the_product_agree_with_the_decoded_table(device, count, width, bits, shape):
    format = TrellisFormat.plan_table((count, width), bits, "fast")
    packed = format.quantize(torch.randn(count, width, device=device), None)
    table = QuantizedEmbedding(format, packed.tensors, torch.tensor([3.0]))
    ids, x = torch.randint(count, shape, device=device), torch.randn(*shape, width, device=device)
    assert len(table.weight) == count
    torch.testing.assert_close(table(ids), 3 * table.dequantize()[ids], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(TiedHead(table)(x), x @ table.dequantize().T, atol=0.05 * width**0.5, rtol=0)


def test_a_table_refuses_what_it_cannot_use():
    format = TrellisFormat.plan_table((70, 64), 4, "fast")
    tensors = format.quantize(torch.randn(70, 64), None).tensors
    with pytest.raises(ValueError, match="format must be able to look rows up"):
        QuantizedEmbedding(NF4Format(70, 64), tensors)
    with pytest.raises(ValueError, match=r"multiplier must be a float tensor \[1\], got torch.float32 \[2\]"):
        QuantizedEmbedding(format, tensors, torch.ones(2))
    with pytest.raises(IndexError, match=r"ids must lie in \[0, 70\), got 70"):
        QuantizedEmbedding(format, tensors)(torch.tensor([70]))
    with pytest.raises(ValueError, match=r"head_bits must be a whole number from 1 to 8, 16 for dense.* got 12"):
        QkitConfig(head_bits=12)


def widths(model, **settings):
    """Of the table and of the head. None is dense."""
    plan = plan_model(model, Recipe.from_dict(settings))
    formats = [plan.formats.get(name) for name in (TABLE, "lm_head")]
    found = [each and (each.spec.code.K if each.name == "trellis" else each.name) for each in formats]
    return found[0], "tied" if plan.tied else found[1]


@pytest.mark.parametrize(
    ("settings", "untied", "tied"),
    [
        ({}, (None, None), (None, None)),
        ({"include": "*"}, (None, 4), (None, 4)),
        ({"include": "embed_tokens", "bits": 3}, (3, None), (3, "tied")),
        ({"head_bits": 5}, (None, 5), (5, "tied")),
        (AUTO, (4, 6), (6, "tied")),
        (AUTO | {"bits": 2.5}, (3, 5), (5, "tied")),
        (AUTO | {"format": "int8"}, (8, 8), (8, "tied")),
        (AUTO | {"embedding_bits": 3}, (3, 6), (3, "tied")),
        (AUTO | {"head_bits": 16}, (4, None), (None, None)),
        (AUTO | {"exclude": "embed_tokens"}, (None, 6), (None, None)),
        (AUTO | {"layers": [{"match": "lm_head", "bits": 5}]}, (4, 5), (5, "tied")),
        (AUTO | {"layers": [{"match": "lm_head", "format": "nf4"}]}, (4, "nf4"), (4, "nf4")),
        ({"embedding_bits": 16, "head_bits": 6}, (None, 6), (None, 6)),
        ({"embedding_bits": 2, "head_bits": 6}, (2, 6), (2, 6)),
    ],
)
def test_what_is_packed(settings, untied, tied):
    assert widths(tiny_model("qwen2"), **settings) == untied
    assert widths(tiny_model("llama"), **settings) == tied


def test_an_end_that_the_model_reads_or_changes_stays_dense_with_its_twin():
    plan = plan_model(tiny_model("mamba"), Recipe(**AUTO))
    assert plan.dense["lm_head"] == plan.dense["backbone.embeddings"] == "the model reads its weight directly"

    class Shifted(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) + 1

    (model := tiny_model("llama")).model.embed_tokens.__class__ = Shifted
    plan = plan_model(model, Recipe(**AUTO))
    assert plan.dense == {TABLE: "it does more than a lookup", "lm_head": "it is tied to a matrix that stays dense"}


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma3_text", "gpt2"])
def test_the_command_packs_both_ends_and_every_route_gives_the_decoded_model(folders, kind, qkit, tmp_path, device):
    source, folder = folders(kind)
    stored, model = load_file(folder / "model.safetensors"), load(folder, device, torch.float32)
    assert not [name for name, t in stored.items() if t.is_floating_point() and t.dim() == 2 and len(t) == 258]
    assert ("lm_head.weight" in stored) == (kind == "qwen2") != isinstance(model.lm_head, TiedHead)
    dense = with_decoded_weights(load(source, device, torch.float32), model)
    assert rel(logits(model), wanted := logits(dense)) < 0.02
    assert model.num_parameters() == load(source).num_parameters()

    again = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    again.save_pretrained(tmp_path / "saved")
    for other in again, load(tmp_path / "saved", device, torch.float32), copy.deepcopy(model):
        assert torch.equal(logits(other), logits(model))
    assert load(folder, device, torch.bfloat16).dtype == again.bfloat16().dtype == torch.bfloat16
    assert AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits.dtype == torch.bfloat16
    assert isinstance(AutoModel.from_pretrained(folder).get_input_embeddings(), QuantizedEmbedding)

    qkit("export", folder, "-o", tmp_path / "dense", "--dense")
    assert load_file(tmp_path / "dense/model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    assert rel(logits(load(tmp_path / "dense", device, torch.float32)), wanted) < 0.03
    assert rel(logits(model.dequantize()), wanted) < 1e-5
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (kind != "qwen2")


def test_tables_for_each_layer_are_packed(device):
    sizes = {"vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 32, "head_dim": 32}
    make = lambda: tiny_model("gemma4_text", global_head_dim=32, **sizes).to(device)  # noqa: E731
    model = quantize_model(make(), QkitConfig("nf4", embedding_bits=8))
    assert isinstance(model.model.embed_tokens_per_layer, QuantizedEmbedding)
    assert rel(logits(model), logits(with_decoded_weights(make(), model))) < 0.002


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_calibration_and_effort_help_the_ends(kind, monkeypatch):
    monkeypatch.setitem(trellis._L, "best", trellis._L["fast"])

    def make():
        model = tiny_model(kind)
        model.model.norm.weight.data *= torch.logspace(-1.5, 0.5, 64)
        return model

    windows, scores = torch.randint(256, (24, 64)), []
    for format, effort in ("int8", "fast"), ("trellis", "fast"), ("trellis", "best"):
        config = QkitConfig(format, 8, effort=effort, include="v_proj", embedding_bits=3, head_bits=3)
        scores.append(evaluate(quantize_model(make(), config, calibration=windows), make(), TOKENS, lambda *_: None).kl)
    assert scores[1] < 0.8 * scores[0]
    assert scores[2] < 1.1 * scores[1]


def test_the_decoder_and_an_offloaded_model_use_the_tied_table(folders, device, tmp_path):
    model, options = load(folders("llama")[1], device, torch.float32), {"max_new_tokens": 6, "do_sample": False}
    prompt, decoder = TOKENS.to(device), Decoder(model)
    assert torch.equal(decoder.generate(prompt, **options), model.generate(prompt, **options))
    places = dict.fromkeys(("model.layers", "model.norm", "model.rotary_emb", "lm_head"), device) | {TABLE: "disk"}
    offloaded = AutoModelForCausalLM.from_pretrained(
        folders("llama")[1], dtype=torch.float32, device_map=places, offload_folder=tmp_path
    )
    assert offloaded.model.embed_tokens.weight.is_meta
    assert torch.equal(offloaded(prompt).logits.cpu(), logits(model))


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_resized_vocabulary_is_dense_and_can_be_saved(folders, kind, tmp_path, device):
    model = load(folders(kind)[1], device, torch.float32)
    before = logits(model)
    assert isinstance(model.resize_token_embeddings(258), QuantizedEmbedding)
    assert model.resize_token_embeddings(260, mean_resizing=False).weight.shape == (260, 64)
    assert rel(logits(model)[..., :258], before) < 0.02
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (kind == "llama")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, device, torch.float32)), logits(model))


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
@pytest.mark.parametrize(
    ("config", "trained"),
    [
        (peft.LoraConfig(target_modules="all-linear"), "down_proj.lora_B"),
        (peft.LoraConfig(target_modules=["lm_head"]), "lm_head.lora_B"),
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), "lm_head.modules_to_save"),
        (peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]), "lora_embedding_A"),
        (peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[int(TOKENS[0, 0])]), "trainable_tokens"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt_encoder"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_train_and_load_again(folders, kind, config, trained, tmp_path, device):
    base = load(folders(kind)[1], device, torch.float32)
    model, tokens = peft.get_peft_model(base, copy.deepcopy(config)), TOKENS.to(device)
    stays_packed = "lora_B" in trained
    assert any(isinstance(m, QuantizedEmbedding) for m in base.modules()) == (
        stays_packed or (kind == "qwen2" and "lm_head" in trained)
    )
    model(input_ids=tokens, labels=tokens).loss.backward()
    assert any(trained in name and p.grad is not None and p.grad.any() for name, p in model.named_parameters())
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(folders(kind)[1], device, torch.float32), tmp_path / "adapter")
    assert rel(logits(again), wanted := logits(model.eval())) < 1e-5
    if "lm_head" in trained:
        again.merge_and_unload().save_pretrained(tmp_path / "merged")
        assert rel(logits(merged := load(tmp_path / "merged", device, torch.float32)), wanted) < 0.02
        assert "model.layers.0.mlp.up_proj" in packed_formats(merged)


def test_inspect_names_the_tie_and_a_false_one_is_refused(folders, qkit, tmp_path):
    layers = json.loads(qkit("inspect", folders("llama")[1], "--json").out)
    assert layers["lm_head"] == layers[TABLE] | {"note": f"tied to {TABLE}"}
    quantize_model(tiny_model("llama"), QkitConfig("nf4")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["tied_head"] = True
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="tied_head needs packed embeddings"):
        load(tmp_path)

"""`Decoder`, against transformers' own forward pass and `generate`."""

import contextlib
import copy
import functools
import itertools
import types
import weakref

import pytest
import qkit_modules
import torch
from qkit_modules import Decoder, QkitConfig, TrellisFormat, quantize_model
from qkit_modules.decoding import Transformer
from qkit_modules.generation import decoder as generation
from qkit_modules.generation.families import base as families
from qkit_modules.generation.handover import read_prompt
from qkit_modules.generation.static import StaticModel, takes_static_cache
from safetensors.torch import load_file, save_model
from tiny import rel, tiny_model, tiny_tokenizer
from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

PROMPTS = torch.randint(256, (3, 11), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(11) >= torch.tensor([[0], [10], [4]])).long()
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 24}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.4, "logits_scaling": 2.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": {"num_key_value_heads": 1, "rope_parameters": YARN, "mlp_bias": True, "sliding_window": 3},
    "mistral": {"sliding_window": 5},
    "qwen2": WINDOW,
    "qwen3": WINDOW,
    "granite": GRANITE,
    "mixtral": {"sliding_window": 6},
    "qwen3_moe": WINDOW | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "granitemoe": GRANITE,
    "gpt_oss": {},
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 5},
    "phi3": {"sliding_window": 5, "partial_rotary_factor": 0.75},
    "olmo2": {"num_key_value_heads": 1},
    "olmo3": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma3_text": {"final_logit_softcapping": 1.0, "query_pre_attn_scalar": 20},
    "gemma4_text": {"final_logit_softcapping": 1.0, "use_double_wide_mlp": True},
    "gemma4_text with experts": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 48, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "deepseek_v3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": {"rope_interleave": False},
    **{kind: {} for kind in ("glm", "glm4", "glm4_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe")},
    **{kind: {} for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
}


def model_of(kind, device, format=None, dtype=torch.float32, **changes):
    model = tiny_model(kind.split()[0], **changes)
    for name, tensor in model.state_dict().items():
        if any(word in name for word in ("norm", "sinks", "scale", "layer_scalar", "correction")):
            nn.init.normal_(tensor, 1, 0.3)
        # Gemma 4 does not scale its scores. At full size they put its own float32 pass 5e-5 from float64.
        if kind.startswith("gemma4") and "q_norm" in name:
            tensor /= len(tensor) ** 0.5
    model = model.to(device, dtype)
    return quantize_model(model, QkitConfig(format, effort="fast"), calibration=PROMPTS) if format else model


def logit_errors(decoder, steps=6, mask=MASK):
    """For each row and step, how far the logits that the decoder chose from are from a whole forward pass."""
    model, seen = decoder.model, []
    prompts, mask = PROMPTS[: len(mask)].to(model.device), mask.to(model.device)
    spy = [lambda _, logits: seen.append(logits.clone()) or logits]
    tokens = decoder.generate(
        prompts, attention_mask=mask, max_new_tokens=steps, eos_token_id=None, logits_processor=spy
    )
    assert decoder._kept
    with torch.no_grad():
        rows = [row[int((1 - own).sum()) : -1] for row, own in zip(tokens, mask, strict=True)]
        want = torch.stack([model(row[None]).logits[0, -steps:] for row in rows]).float()
    return (torch.stack(seen, 1) - want).norm(dim=-1) / want.norm(dim=-1)


def declining(device, reason):
    return pytest.warns(UserWarning, match=reason) if device == "cuda" else contextlib.nullcontext()


def test_every_family_is_tested():
    assert {name.split(".")[2] for name in families.FAMILIES} == {
        kind.split()[0].removesuffix("_text") for kind in FAMILIES
    }


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_gives_the_models_own_logits(kind, device, monkeypatch):
    decoder = Decoder(model_of(kind, device, "nf4", **FAMILIES[kind]))
    assert logit_errors(decoder).max() < 2e-5
    assert isinstance(decoder._engine, Transformer)
    assert (decoder._kept[3].captured is not None) == (device == "cuda")
    monkeypatch.setattr(generation, "_PREFILL_ROWS", 15)  # chunks of 5, 5 and 1, on the kept cache and graph
    assert logit_errors(decoder, mask=MASK.roll(1, 0)).max() < 2e-5
    engine, tokens = decoder._engine, PROMPTS.to(device)
    if kind == "llama":  # which has no window, though its cache would
        decoder.model.config.sliding_window = None
    with torch.no_grad():  # and from the cache that the model's own pass leaves
        cache = engine.new_cache(3, 12)
        first = read_prompt(
            decoder.model, engine, tokens[:, :-1], {"attention_mask": torch.ones_like(tokens[:, :-1])}, cache
        )
        got, want = torch.stack([first, engine(tokens[:, -1:], cache)], 1), decoder.model(tokens).logits[:, -2:]
    assert rel(got, want) < 2e-5


def pictured(kind):
    """Two prompts, of which the second is padded, with a picture in each."""
    tokens, mask = PROMPTS[:2] % 200 + 8, MASK[::2]
    tokens[:, 4:10] = torch.tensor([6, 5, 5, 5, 5, 7])
    inputs = {"input_ids": tokens, "attention_mask": mask, "pixel_values": torch.randn(2, 3, 28, 28)}
    if kind.startswith("qwen"):  # four places, but two positions
        inputs |= {"pixel_values": torch.randn(32, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    marks = {"gemma3": "token_type_ids", "llava": None}.get(kind, "mm_token_type_ids")
    return inputs | ({marks: (tokens == 5).long()} if marks else {})


@pytest.mark.parametrize("kind", ["gemma3", "llava", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_the_fused_blocks_go_on_from_a_prompt_with_pictures(kind, device):
    model, logits = model_of(kind, device, "nf4"), []
    inputs = {name: tensor.to(device) for name, tensor in pictured(kind).items()}
    for generator in (decoder := Decoder(model)), model:
        spy = [lambda _, scores: logits.append(scores.clone()) or scores]
        generator.generate(**inputs, max_new_tokens=5, eos_token_id=None, logits_processor=spy)
    assert isinstance(decoder._engine, Transformer)
    assert decoder._kept.cache.filled.min() >= 15
    assert rel(torch.stack(logits[:5]), torch.stack(logits[5:])) < 2e-5


@pytest.mark.parametrize("kind", ["gemma4", "mistral3"])
def test_a_vision_models_text_part_is_fused_unless_the_model_adds_to_it(kind, device, monkeypatch):
    decoder = Decoder(model := model_of(kind, device, "nf4"))
    assert logit_errors(decoder).max() < 2e-5
    assert isinstance(decoder._engine, Transformer)
    forward = type(model).forward
    halved = lambda *args, **kwargs: types.SimpleNamespace(logits=forward(*args, **kwargs).logits / 2)  # noqa: E731
    monkeypatch.setattr(type(model), "forward", halved)
    assert not families.family_of(model)


@pytest.mark.filterwarnings("ignore:.*this model's step waits")  # dense experts in float32
@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss", "mixtral"])
def test_dense_models(kind, device):
    assert logit_errors(Decoder(model_of(kind, device))).max() < 2e-5


@pytest.mark.parametrize("format", ["trellis", "mxfp4", "nf4", "int8"])
def test_each_format_in_16_bits_takes_one_product_for_q_k_and_v(format, device):
    model = model_of(
        "qwen2", device, format, torch.float16, intermediate_size=192, hidden_size=128, num_key_value_heads=1
    )
    before = copy.deepcopy(model.state_dict())
    decoder = Decoder(model)
    assert logit_errors(decoder).max() < (4e-2 if format == "int8" else 6e-3)  # int8 rounds x too
    for projection in (decoder._engine.blocks[0].qkv, decoder._engine.blocks[0].mlp.gate_up):
        assert projection.fused or len(projection.products) == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss", "qwen3_moe"])
def test_a_short_prompt_gets_a_graph_when_its_length_comes_again(kind, device):
    sizes = {"intermediate_size": 192, "moe_intermediate_size": 64, "num_experts_per_tok": 4}  # all, so no near ties
    decoder = Decoder(model_of(kind, device, "trellis", torch.float16, **sizes))
    for call, mask in enumerate((MASK, MASK.roll(1, 0), MASK.roll(2, 0))):
        assert logit_errors(decoder, mask=mask).max() < 6e-3
        captured = [each.captured is not None for each in decoder._kept.prompts.values()]
        assert captured == ([call > 0] if device == "cuda" else [])
    for length in (40, 40, 70, 70, 40, 70):  # these share their memory
        tokens = torch.randint(256, (3, length), device=device)
        options = {"max_new_tokens": 2, "eos_token_id": None}
        assert torch.equal(decoder.generate(tokens, **options), Decoder(decoder.model).generate(tokens, **options))


def test_joined_layers_are_held_once_and_still_save(device, tmp_path):
    def held():
        return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in model.state_dict().values()}

    model = model_of("qwen2", device, "nf4")
    size, first = sum(held().values()), Decoder(model)
    old = weakref.ref(model.model.layers[0].self_attn.k_proj.weight.untyped_storage())
    assert old() is not None
    tokens = first.generate(PROMPTS.to(device), max_new_tokens=4)
    storages = held()
    assert sum(storages.values()) == size
    assert old() is None
    assert first._engine.blocks[0].qkv.products[0].keywords["tensors"]["weight"].data_ptr() in storages
    weights = [getattr(model.model.layers[0].self_attn, f"{name}_proj").weight for name in "qkv"]
    assert [weights[0].data_ptr() + i * weights[0].nbytes for i in range(3)] == [each.data_ptr() for each in weights]
    assert torch.equal(without_fallback(model, PROMPTS.to(device), max_new_tokens=4), tokens)
    assert held() == storages
    save_model(model, tmp_path / "plain.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "plain.safetensors", device), model.state_dict(), rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(qkit_modules.load(tmp_path, device).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_it_follows_changes_to_the_model(device):
    model = model_of("qwen2", device, "nf4")
    decoder, attention = Decoder(model), model.model.layers[0].self_attn
    trellis = TrellisFormat.plan((64, 64), 4, "fast").quantize(torch.randn(64, 64, device=device) / 8, None)
    for change in (
        lambda: None,
        lambda: attention.k_proj.absmax.mul_(3),
        lambda: attention.v_proj.quant_map.mul_(2),  # a table that the three layers had in common
        lambda: setattr(attention.v_proj, "bias", nn.Parameter(torch.randn(64, device=device))),
        lambda: setattr(attention, "q_proj", qkit_modules.TrellisLinear(trellis.format, trellis.tensors).eval()),
    ):
        change()
        assert logit_errors(decoder).max() < 2e-5


def test_adapters_can_be_switched(device):
    peft = pytest.importorskip("peft", "0.22")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    decoder = Decoder(model := peft.get_peft_model(model_of("llama", device, "nf4"), config).eval())
    assert logit_errors(decoder).max() < 2e-5
    with model.disable_adapter():
        assert logit_errors(decoder).max() < 2e-5


@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "gpt_neox", "opt", "falcon"])
def test_other_models_run_their_own_forward_pass_on_a_static_cache(kind, device, monkeypatch):
    model = model_of(kind, device, "nf4")
    assert takes_static_cache(model)
    assert not families.family_of(model)
    if device == "cpu":  # where a static cache gains nothing, and so is not chosen
        static = types.SimpleNamespace(transformer=lambda: StaticModel(model))
        monkeypatch.setattr(generation, "family_of", lambda _: static)
    decoder = Decoder(model)
    for mask in (MASK, MASK.roll(1, 0)):
        assert logit_errors(decoder, mask=mask).max() < 2e-5
    assert (decoder._kept[3].captured is not None) == (device == "cuda")


def test_settings_that_the_fused_blocks_lack_are_not_covered():
    dynamic = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
    assert families.family_of(tiny_model("llama"))
    for changes in ({"hidden_act": "gelu"}, {"rope_parameters": dynamic}, {"is_causal": False}):
        assert not families.family_of(tiny_model("llama", **changes))


def without_fallback(model, *arguments, **options):
    """`Decoder.generate`, which must run its own loop."""
    decoder = Decoder(model)
    tokens = decoder.generate(*arguments, **options)
    assert decoder._kept, "the call went to transformers' loop"
    return tokens


def both_ways(model, declined=False, **options):
    results, decoder = [], Decoder(model)
    for generator in (decoder, model):
        torch.manual_seed(1)
        results.append(generator.generate(PROMPTS.to(model.device), **{"max_new_tokens": 12} | options))
    assert (decoder._kept is None) == declined
    assert torch.equal(*results)
    assert not results[0].is_inference()
    return results[0]


def test_it_returns_what_generate_returns(device):
    model, tokenizer = model_of("qwen2", device), tiny_tokenizer()
    plain = both_ways(model, attention_mask=MASK.to(device))
    ends = [int(plain[0, 13]), int(plain[1, 15]), int(plain[2, 17])]
    assert both_ways(model, attention_mask=MASK.to(device), eos_token_id=ends, pad_token_id=0).shape[1] <= 18
    assert both_ways(model, max_new_tokens=1).shape == (3, 12)
    both_ways(model, do_sample=True, top_k=20, temperature=0.7, repetition_penalty=1.3, num_return_sequences=2)
    letters = {"suppress_tokens": [i for i in range(258) if tokenizer.decode([i]) not in "abc"], "do_sample": True}
    assert both_ways(model, stop_strings=["a", "b"], tokenizer=tokenizer, pad_token_id=0, **letters).shape[1] < 23


def test_streaming(device):
    calls, model = [], model_of("qwen2", device)
    streamer = types.SimpleNamespace(put=calls.append, end=lambda: calls.append(None))
    tokens = without_fallback(model, PROMPTS[:1].to(device), max_new_tokens=5, streamer=streamer)
    assert calls.pop() is None
    assert torch.cat([each.flatten() for each in calls]).tolist() == tokens[0].tolist()


def test_what_it_cannot_do_goes_to_transformers(device):
    model = model_of("qwen2", device)
    with declining(device, "beam_search"):
        both_ways(model, declined=True, num_beams=2)
    with declining(device, "padding on the left"):
        both_ways(model, declined=True, attention_mask=MASK.flip(1).to(device))
    with declining(device, "return_dict_in_generate"):
        assert Decoder(model).generate(
            PROMPTS.to(device), max_new_tokens=2, return_dict_in_generate=True
        ).sequences.shape == (3, 13)
    with declining(device, "hooks"), model.model.layers[0].register_forward_hook(lambda _, args, out: -out):
        both_ways(model, declined=True)
    with declining(device, "no static cache"):
        both_ways(model_of("mamba", device), declined=True, max_new_tokens=2)


def test_bad_arguments(device):
    with pytest.raises(TypeError, match="model must be a transformers model that can generate, got Linear"):
        Decoder(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="token ids from 0 to 257, got 258"):
        Decoder(model_of("llama", device)).generate(torch.tensor([[1, 258]], device=device), max_new_tokens=2)


def test_a_scratch_cache_holds_one_block_and_gives_the_same_logits(device):
    engine, tokens = families.family_of(model_of("llama", device)).transformer(), PROMPTS.to(device)
    caches = [engine.new_cache(*tokens.shape, scratch) for scratch in (False, True)]
    assert [len({states.data_ptr() for states in cache.states}) for cache in caches] == [2, 1]
    with torch.no_grad():
        assert torch.equal(*(engine(tokens, cache) for cache in caches))


@pytest.mark.parametrize("bits", [16, 4])
def test_after_warming_up_no_size_compiles_anything(bits, device, monkeypatch):
    if device != "cuda":
        pytest.skip("only GPU kernels are compiled")
    import triton
    from cuda.bindings import driver

    sizes = {"intermediate_size": 128, "head_dim": 64, "max_position_embeddings": 4096}
    decoder = Decoder(model_of("llama", device, "trellis", torch.bfloat16, **sizes), cache_bits=bits)
    decoder.warm_up()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: pytest.fail(what["repr"]))
    monkeypatch.setattr(driver, "cuModuleLoadData", lambda _: pytest.fail("a CUDA kernel was built"))
    for batch, length in ((1, 1), (1, 16), (3, 7), (16, 33), (37, 64), (100, 2), (2, 600), (1, 3000)):
        tokens = decoder.generate(
            torch.ones(batch, length, dtype=torch.long, device=device), max_new_tokens=3, eos_token_id=None
        )
        assert tokens.shape == (batch, length + 3)


LONG_ROPE = {"original_max_position_embeddings": 16, "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
ROPES = {
    "default": {},
    "linear": {"factor": 2.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 16},
    "proportional": {"partial_rotary_factor": 0.5},
    "dynamic": {"factor": 4.0},
    "longrope": LONG_ROPE | {"factor": 4.0},
}


def test_every_rope_type_is_tested():
    assert ROPES.keys() == {"default", *ROPE_INIT_FUNCTIONS}


@pytest.mark.filterwarnings("ignore:qkit slow path")
@pytest.mark.parametrize(("kind", "rope"), [*(("llama", rope) for rope in ROPES), ("phi3", "longrope")])
@pytest.mark.parametrize("steps", [6, 24], ids=["within the first 16 positions", "past them"])
def test_every_rope_type_gives_transformers_logits(kind, rope, steps, device, monkeypatch):
    settings = {"rope_parameters": {"rope_type": rope, "rope_theta": 100.0} | ROPES[rope]}
    settings |= {"max_position_embeddings": 16 if rope == "dynamic" else 64}
    settings |= {"original_max_position_embeddings": 16} if kind == "phi3" else {}
    model, logits = model_of(kind, device, **settings), []
    if device == "cpu" and not families.family_of(model):  # it takes the path that it would on a GPU
        static = types.SimpleNamespace(transformer=lambda: StaticModel(model))
        monkeypatch.setattr(generation, "family_of", lambda _: static)
    for generator in (decoder := Decoder(model)), model:
        spy = [lambda _, scores: logits.append(scores.clone()) or scores]
        generator.generate(PROMPTS.to(device), max_new_tokens=steps, eos_token_id=None, logits_processor=spy)
    assert (decoder._kept is None) == (rope in ("dynamic", "longrope") and steps > 6)
    torch.testing.assert_close(logits[:steps], logits[steps:], rtol=1e-4, atol=1e-4)


def peak_bytes(run, device):
    """Of the tensors that it allocates."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return max(itertools.accumulate(size for _, size in changes))


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", "nf4"), ("llama", "trellis"), ("gpt_oss", "nf4"), ("gemma3_text", "nf4"), ("qwen3_next", "nf4")],
)
def test_a_long_prompt_takes_no_more_memory_than_in_generate(kind, format, device):
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "max_position_embeddings": 8192}
    model = model_of(kind, device, format, torch.bfloat16 if device == "cuda" else torch.float32, **sizes)
    tokens = torch.randint(256, (1, 3000), device=device)
    runs = functools.partial(without_fallback, model), model.generate
    for run in runs if device == "cuda" else ():  # cuBLAS keeps a workspace for each stream
        run(tokens, max_new_tokens=3)
    ours, theirs = (peak_bytes(functools.partial(run, tokens, max_new_tokens=3), device) for run in runs)
    assert 0 < ours <= theirs

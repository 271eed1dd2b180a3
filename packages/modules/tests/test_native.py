"""The decoder in C++, against the same blocks in PyTorch."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import qkit_blockwise
import qkit_codebooks
import qkit_modules
import torch
from qkit_modules import Decoder, Experts, QkitConfig, quantize_model
from qkit_modules.decoding import Transformer, natively
from qkit_modules.decoding.balance import with_packed_cache
from qkit_modules.decoding.native import NativeTransformer
from qkit_modules.generation.decoder import fused_engine, prefill
from qkit_modules.generation.families.base import family_of
from qkit_modules.layers import QuantizedLinear
from test_generation import FAMILIES, model_of
from test_shares import random_weight
from tiny import rel

pytestmark = pytest.mark.skipif(os.environ.get("QKIT_TEST_DEVICE", "cpu") != "cpu", reason="it is for a CPU")
NATIVE = [package._runtime.native for package in (qkit_modules, qkit_codebooks, qkit_blockwise)]
RAGGED = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "head_dim": 22}
LONG = {"max_position_embeddings": 512}


@pytest.fixture(params=NATIVE[0].BUILDS)
def build(request, monkeypatch):
    assert NATIVE[0].supported_builds(), "the C++ was not built"
    if request.param not in NATIVE[0].supported_builds():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("QKIT_CPU_BUILD", request.param)
    for native in NATIVE:
        native.library.cache_clear()
    yield
    for native in NATIVE:
        native.library.cache_clear()


def logits(engine, length=9, batch=3):
    """After a padded prompt, after more of it, after a step, and after a step of one row in another's place."""
    tokens, cache = (
        torch.randint(256, (batch, length + 5), generator=torch.Generator().manual_seed(0)),
        engine.new_cache(batch, length + 5),
    )
    for states in cache.states:
        states.fill_(torch.nan if states.is_floating_point() else 255)
    cache.reset(torch.arange(batch) * 3)
    found = [prefill(engine, part, cache) for part in tokens[:, :-1].split([length, 3, 1], 1)]
    alone = cache._replace(slots=cache.slots[-1:], filled=cache.filled[-1:], padding=cache.padding[-1:])
    return torch.cat([*found, engine(tokens[-1:, -1:], alone)])


@torch.no_grad()
def check(model, error, whole=True, **sizes):
    ours = natively(plain := family_of(model).transformer())
    assert (type(ours), type(plain)) == (NativeTransformer, Transformer)
    got, want = logits(ours, **sizes), logits(plain, **sizes)
    assert ((got - want).norm(dim=1) < error * want.norm(dim=1)).all()
    assert (len(ours.program(1, 1).parts) == 1) == whole


def in_trellis_codes(model, name="trellis"):
    for owner, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear and module.out_features > 8:
            weight = random_weight(name, tuple(module.weight.shape))
            model.set_submodule(owner, QuantizedLinear(weight.format, weight.tensors, module.bias))
        elif hasattr(module, "gate_up_proj") and owner.endswith("experts"):
            stacks = (random_weight(name, tuple(t.shape[1:]), len(t)) for t in (module.gate_up_proj, module.down_proj))
            model.set_submodule(owner, Experts(*stacks))
    return model


@pytest.mark.parametrize(
    "kind", ["gpt_oss", "granitemoe", "glm4_moe", "glm4", "olmo3", "phi3", "gemma3_text", "gemma4_text", "qwen3_next"]
)
def test_each_kind_of_step(kind, build):
    check(model_of(kind, "cpu", "nf4", **FAMILIES[kind]), 2e-5, whole=kind not in ("gemma4_text", "qwen3_next"))


@pytest.mark.parametrize("format", [None, "nf4", "mxfp4"])
def test_ragged_sizes_and_a_prompt_of_several_passes(format, build):
    model = model_of("qwen3", "cpu", format, **RAGGED, **LONG, **FAMILIES["qwen3"] | {"sliding_window": 70})
    check(model, 2e-5, whole=format != "mxfp4", length=150)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("kind", "sizes"), [("gpt_oss", {}), ("qwen3", RAGGED), ("llama", {"head_dim": 256})])
@torch.no_grad()
def test_a_packed_cache(kind, sizes, bits, build):
    """A few numbers round the other way, each by a whole step."""
    dense = family_of(model_of(kind, "cpu", **sizes, **LONG, **FAMILIES[kind])).transformer()
    plain = with_packed_cache(dense, bits, 256, None, 256)
    got, want, unpacked = (logits(each, length=300, batch=2) for each in (natively(plain), plain, dense))
    assert rel(got, want) < 0.2 * rel(unpacked, want)


@pytest.mark.parametrize(("kind", "code"), [("qwen2", "trellis"), ("qwen3_moe", "trellis"), ("qwen3_moe", "exl3")])
def test_trellis_codes(kind, code, build):
    model = model_of(kind, "cpu", **RAGGED, **LONG, num_experts_per_tok=4)  # all experts, so no near ties
    check(in_trellis_codes(model, code), 2e-3, length=7, batch=2)  # inputs are rounded about as to float16
    # For a prompt, this code's weights may be rounded to 8 bits too, which random attention makes several times worse.
    check(model, 6e-2 if code == "trellis" else 2e-3, length=100)


def test_a_lone_row_whose_tasks_are_taken_several_at_a_time(build, monkeypatch):
    """Gate and up have 49 tasks each. They go in threes, so one turn spans both layers, and the last is short."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    check(in_trellis_codes(model_of("llama", "cpu", intermediate_size=49 * 128)), 2e-3, batch=1)


def test_a_tied_packed_head_and_mxfp4_experts_are_native(build):
    check(quantize_model(model_of("llama", "cpu"), QkitConfig("nf4", embedding_bits=4, head_bits=4)), 2e-3)
    check(model_of("gpt_oss", "cpu", "mxfp4"), 2e-5)


def test_a_value_that_is_not_finite_spoils_only_its_row(build):
    engine = fused_engine(Decoder(in_trellis_codes(model_of("qwen3_moe", "cpu"))))
    spoiled = dataclasses.replace(engine, embed=lambda tokens: engine.embed(tokens) / tokens[..., None])
    with torch.no_grad():
        for tokens in torch.tensor([[0], [1]]), torch.tensor([[0]]):
            found = spoiled(tokens, engine.new_cache(len(tokens), 4))
            assert found.isnan().float().mean(1).tolist() == [1, 0][: len(tokens)]


@torch.no_grad()
def test_the_result_does_not_depend_on_the_threads(build):
    engine, usual = fused_engine(Decoder(model_of("mixtral", "cpu", "nf4"))), torch.get_num_threads()

    @torch.no_grad()
    def with_threads(count):
        torch.set_num_threads(count)
        return logits(engine)

    try:
        with ThreadPoolExecutor(3) as callers:
            found = [*callers.map(with_threads, [1, 2, 7] * 3)]
    finally:
        torch.set_num_threads(usual)
    assert max(rel(each, found[0]) for each in found) < 1e-5  # a dense head's prompt goes through torch


@torch.no_grad()
def test_a_cache_that_does_not_fit_is_refused():
    engine, tokens = fused_engine(Decoder(model_of("llama", "cpu"))), torch.zeros(2, 3, dtype=torch.long)
    with pytest.raises(ValueError, match="room for 3 tokens, but slot 0 has 0 of 2"):
        engine(tokens, engine.new_cache(2, 2))
    with pytest.raises(ValueError, match="for 2 rows of 3 tokens"):
        engine(tokens, engine.new_cache(1, 8))
    with pytest.raises(ValueError, match="slot 2"):
        engine(tokens, (cache := engine.new_cache(2, 8))._replace(slots=cache.slots + 1))

"""Whole models with a packed cache, and with sliding windows that keep only their own tokens."""

import contextlib
import json

import pytest
import torch
from qkit_modules import Decoder, QkitConfig, quantize_model
from qkit_modules.cli.serve import app
from qkit_modules.decoding import storage
from qkit_modules.generation.decoder import fused_engine
from qkit_modules.serving.scheduler import Scheduler
from test_scheduler import check_answer, finished, started
from tiny import TEMPLATE, TEXT, rel, save_tiny, tiny_model
from typer.testing import CliRunner

# Of the logits. The keys and values themselves have errors of 0.006 and 0.1.
ERRORS = {16: (0, 1e-4), 8: (1e-4, 0.02), 4: (0.01, 0.3)}
LONG = {"max_position_embeddings": 1024}


def model_of(kind, device, **changes):
    """Every token takes every expert, so that no error changes its route. They are packed, as a graph needs."""
    if kind != "gpt_oss":
        return tiny_model(kind, **changes).to(device)
    model = tiny_model(kind, num_experts_per_tok=4, **changes).to(device)
    return quantize_model(model, QkitConfig("mxfp4", include=["*experts*"]))


@torch.no_grad()
def error_of(decoder, length, new=3, padding=5):
    """Against transformers' own pass over the same tokens."""
    model, seen = decoder.model, []
    tokens = torch.randint(8, 256, (2, length), generator=torch.Generator().manual_seed(0)).to(model.device)
    mask = (torch.arange(length) >= torch.tensor([[0], [padding]])).long().to(model.device)
    options = {"max_new_tokens": new, "eos_token_id": None, "logits_processor": [lambda _, x: seen.append(x) or x]}
    text = decoder.generate(tokens, attention_mask=mask, **options)
    want = [model(row[None, start:-1]).logits[0, -new:] for row, start in zip(text, (0, padding), strict=True)]
    return rel(torch.stack(seen, 1), torch.stack(want))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "olmo3", "gemma4_text", "qwen3_5_text"])
def test_the_logits_are_near_and_the_cache_is_smaller(kind, bits, device):
    model = model_of(kind, device, initializer_range=0.02 if kind == "gemma4_text" else 0.08)
    for name, norm in model.named_parameters():
        if kind == "gemma4_text" and "q_norm" in name:
            norm.data /= 8  # it has no other scale for its scores
    packed, plain = Decoder(model, cache_bits=bits), Decoder(model)
    assert ERRORS[bits][0] < error_of(packed, 40) < ERRORS[bits][1]
    error_of(plain, 40)
    for small, large in zip(packed._kept.cache.states, plain._kept.cache.states, strict=True):
        assert small.nbytes == large.numel() * (bits + 32 / large.shape[-1]) / 8 or large.dim() == 2


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("exact", [False, True])
def test_a_sliding_layer_keeps_only_its_window(exact, bits, device):
    decoder = Decoder(model_of("gpt_oss", device, **LONG), exact=exact, cache_bits=bits)
    assert error_of(decoder, 540, new=6) < ERRORS[bits][1]  # the steps cross the ring's end
    assert [states.shape[3] for states in decoder._kept.cache.states] == [7 + storage.SPARE + (bits == 8), 768]


def test_a_bias_on_the_keys_costs_nothing(device):
    """Qwen2 has such biases, on the features that turn most slowly."""
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e9}).to(device)
    before = error_of(Decoder(model, cache_bits=4), 40)
    for block in model.model.layers:
        block.self_attn.k_proj.bias.data.view(2, 2, 16)[..., 13:] += 100
    assert error_of(Decoder(model, cache_bits=4), 40) < 1.5 * before


def test_a_picture_is_handed_over_to_a_packed_cache(device):
    model, tokens = tiny_model("gemma3").to(device), torch.tensor([[9, 5, 5, 5, 5, *range(20, 40)]], device=device)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    inputs, found = {"pixel_values": torch.randn(1, 3, 28, 28, device=device), "max_new_tokens": 2}, []
    for bits in (16, 8):
        Decoder(model, cache_bits=bits).generate(tokens, **inputs, logits_processor=[lambda _, x: found.append(x) or x])
    assert ERRORS[8][0] < rel(found[3], found[1]) < ERRORS[8][1]


def test_what_cannot_be_packed_says_so(device):
    tokens = torch.ones(1, 3, dtype=torch.long, device=device)
    with pytest.raises(ValueError, match="cache_bits must be one of 16, 8, 4, got 3"):
        Decoder(tiny_model("llama"), cache_bits=3)
    for kind, reason in ("gpt2", "has no fused blocks"), ("deepseek_v3", "keeps no keys and values"):
        with pytest.raises(ValueError, match=f"cache_bits must be 16 for .*{reason}"):
            Decoder(tiny_model(kind).to(device), cache_bits=8).generate(tokens, max_new_tokens=1)
    with pytest.warns(Warning, match="its unpacked cache, since the mode is beam_search"):
        Decoder(tiny_model("llama").to(device), cache_bits=8).generate(tokens, max_new_tokens=1, num_beams=2)
    (hooked := tiny_model("llama").to(device)).lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="cache_bits must be 16 for this model, since it has hooks"):
        fused_engine(Decoder(hooked, cache_bits=8))


def test_a_server_reuses_only_what_a_window_still_holds(device):
    model, text = tiny_model("gemma3_text", **LONG).to(device), [i * i % 251 for i in range(600)]
    with contextlib.closing(Scheduler(model, set(), 2)) as scheduler:
        for shared, reused in (600, 0), (400, 400), (200, 0), (20, 20), (600, 200):
            answer, updates = started(scheduler, prompt := [*text[:shared], 255], 2)
            check_answer(model, prompt, updates, 2)
            assert answer.reused == reused


def test_a_server_copies_a_packed_prefix(device):
    model, text, said = tiny_model("llama").to(device), list(range(60)), []
    for earlier in [], [text]:
        with contextlib.closing(Scheduler(model, set(), 2, cache_bits=8)) as scheduler:
            for prompt in (*earlier, [*text[:20], 255]):
                answer, updates = started(scheduler, prompt, 3)
                logs = finished(updates)[1]
            assert (answer.reused, scheduler.slots.cache.states[0].dtype) == (20 * len(earlier), torch.uint8)
            said.append(torch.tensor(logs))
    torch.testing.assert_close(*said, atol=2e-3, rtol=0)


def test_the_commands(tmp_path, device):
    folder = save_tiny("llama", tmp_path / "model", torch.float32, TEMPLATE, **LONG)
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")

    def run(command, bits, *more, **options):
        arguments = command, folder, "--device", device, "--cache-bits", bits, *more
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options).stdout

    scoring = "--reference", folder, "--text", tmp_path / "text.txt", "--windows", 1, "--window-length", 300
    none, little, more = (json.loads(run("eval", bits, *scoring, "--no-chat", "--json"))["kl"] for bits in (16, 8, 4))
    assert none == 0 < 30 * little < more < 0.02
    asked = "--max-new-tokens", 1
    assert run("generate", 8, "hello", *asked) == run("generate", 16, "hello", *asked)
    assert run("chat", 8, *asked, input="hello\n") == run("chat", 16, *asked, input="hello\n")
    for command in ("eval", "generate", "chat", "serve"):
        with pytest.raises(ValueError, match="cache-bits must be one of 16, 8, 4, got 2"):
            run(command, 2)

"""The care that is taken of a mixture of experts' attention sink."""

import threading
from collections import Counter

import pytest
import torch
from qkit_modules.quantize.passes import trial
from qkit_modules.quantize.passes.order import run_passes
from qkit_modules.quantize.passes.packer import Packer
from qkit_modules.quantize.passes.sinks import first_tokens
from qkit_modules.quantize.passes.state import Run
from qkit_modules.quantize.passes.trial import predicted_divergences
from qkit_modules.quantize.plan import plan_model
from qkit_modules.quantize.ranks import Ranks
from qkit_modules.quantize.recipe import Recipe
from qkit_modules.quantize.work import InMemory
from tiny import rel, tiny_model

CASES = [("mixtral", 999, False), ("mixtral", 999, True), ("mixtral", 1, False), ("llama", 999, False)]


def with_sink(kind, size=999, **settings):
    """The second block's MLP gives the first token that many times its output."""
    model = tiny_model(kind, **settings)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, y: torch.cat([size * y[:, :1], y[:, 1:]], 1))
    return model


@pytest.mark.parametrize(("kind", "size", "starts_alike"), CASES)
def test_layers_before_an_experts_sink_cost_more(kind, size, starts_alike, monkeypatch):
    model, windows, recipe = with_sink(kind, size, num_hidden_layers=3), torch.randint(256, (4, 16)), Recipe()
    windows[:, 0] *= not starts_alike
    run = Run(model, plan_model(model, recipe, sized=True), recipe, windows, 0, InMemory())
    predicted = predicted_divergences(run)
    monkeypatch.setattr(trial, "_CAUTION", 1)
    ratios = {name: round(predicted[name][3] / costs[3]) for name, costs in predicted_divergences(run).items()}
    before = ("model.layers.0.", "model.layers.1.self_attn.") * ((kind, size, starts_alike) == CASES[0])
    assert ratios == {name: 4 if name.startswith(before) else 1 for name in run.plan.choices}


@pytest.mark.parametrize(("effort", "runs"), [("fast", 1), ("best", 2)])
@pytest.mark.parametrize(("kind", "size", "starts_alike"), CASES)
def test_first_tokens_pass_the_blocks_up_to_the_sink_and_no_more(kind, size, starts_alike, effort, runs):
    model, windows = with_sink(kind, size, num_hidden_layers=3), torch.randint(256, (9, 16))
    windows[:, 0] *= not starts_alike
    recipe, seen, threads = Recipe(effort=effort), Counter(), threading.active_count()
    run = Run(model, plan_model(model, recipe), recipe, windows, 0, InMemory(), fits_twice=False)
    for place, block in enumerate(model.model.layers):
        block.register_forward_pre_hook(
            lambda _, x, place=place: seen.update([place] * len(x[0]) * (x[0].shape[1] == 1))
        )
    run_passes(run)
    count = runs * run.windows.numel() // 2
    assert seen == ({0: count, 1: count} if (kind, size, starts_alike) == CASES[0] else {})
    assert {name for block in run.blocks() for name in block} == run.plan.formats.keys()
    assert threading.active_count() == threads


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_a_hessian_counts_the_windows_and_the_first_tokens(effort, monkeypatch):
    model, recipe, seen, matrix = with_sink("mixtral"), Recipe(effort=effort), {}, Packer.matrix
    run = Run(model, plan_model(model, recipe), recipe, torch.randint(16, (9, 16)), 0, InMemory(), fits_twice=False)
    (feed,) = first_tokens(Packer(model, run.plan, 0, Ranks(), {}), run.windows)
    assert {*run.windows.flatten().tolist()} < {*feed.tokens.flatten().tolist()}
    monkeypatch.setattr(Packer, "matrix", lambda p, name, w, h, s: seen.update({name: h}) or matrix(p, name, w, h, s))
    run_passes(run)
    tokens = torch.cat([run.windows.flatten(), feed.tokens.flatten()])
    x = model.model.layers[0].input_layernorm(model.model.embed_tokens(tokens))
    assert rel(seen["model.layers.0.self_attn.v_proj"], x.T @ x / len(x)) <= 1e-5


@pytest.mark.parametrize(("kind", "count"), [("qwen3_moe", 32), ("qwen3_next", 0)])
def test_a_model_with_recurrent_layers_gets_no_first_tokens(kind, count):
    packer = Packer(model := with_sink(kind), plan_model(model, Recipe()), 0, Ranks(), {})
    assert sum(len(feed.tokens) for feed in first_tokens(packer, torch.randint(256, (4, 16)))) == count

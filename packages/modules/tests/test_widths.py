"""What an error costs, and the widths that are chosen by that."""

import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qkit_modules import load
from qkit_modules.evaluation.perplexity import evaluate
from qkit_modules.hf.swap import packed_parts, swap_in
from qkit_modules.quantize.calibration import gradients
from qkit_modules.quantize.calibration.gradients import output_costs, output_sensitivities
from qkit_modules.quantize.passes import costs
from qkit_modules.quantize.passes.packer import Packer
from qkit_modules.quantize.passes.rounding import quantize_blocks
from qkit_modules.quantize.passes.state import Run
from qkit_modules.quantize.passes.trial import predicted_divergences
from qkit_modules.quantize.passes.widths import cheapest
from qkit_modules.quantize.plan import plan_model
from qkit_modules.quantize.recipe import Recipe
from qkit_modules.quantize.work import InMemory
from tiny import rel, save_tiny, tiny_model


def silent(*_):
    pass


def test_costs_are_the_diagonal_of_the_sensitivity_with_one_block_in_memory(monkeypatch):
    monkeypatch.setattr(gradients, "_CPU_BATCH_TOKENS", 64)
    model, windows, loads = tiny_model("llama"), torch.randint(256, (3, 64)), []
    blocks = list(model.model.layers)
    layers = [blocks[0].self_attn.k_proj, blocks[1].mlp.down_proj]
    found = output_costs(model, layers, blocks, lambda block: loads.append(blocks.index(block)), windows, 0, silent)
    for layer, whole in output_sensitivities(model, layers, windows, 0, silent).items():
        assert rel(found[layer][0], whole.diagonal() / windows.numel()) < 1e-5
    assert loads == [0, 1, 1, 0] * 3


@pytest.mark.parametrize(
    ("kind", "part"), [("llama", "1.mlp.down_proj"), ("llama", "0.self_attn.v_proj"), ("gpt_oss", "1.mlp.experts")]
)
def test_the_trial_predicts_the_divergence_at_each_width(kind, part):
    model, windows = tiny_model(kind), torch.randint(256, (64, 64))
    recipe = Recipe(include=(part,))
    run = Run(model, plan := plan_model(model, recipe, sized=True), recipe, windows, 0, InMemory())
    costs.measure_costs(run)
    predicted = predicted_divergences(run)
    for width in (3, 6):
        plan.formats.update({name: c.format(plan.formats[name].shape, width) for name, c in plan.choices.items()})
        blocks = quantize_blocks(Packer(model, plan, 0, run.ranks, run.costs), windows)
        swap_in(changed := tiny_model(kind), {name: weight for _, block in blocks for name, weight in block.items()})
        measured = evaluate(changed, model, list(windows), silent).kl
        assert 0.6 < sum(each[width] for each in predicted.values()) / measured < 1.6


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(0, 1), st.sampled_from([1, 10**9]), st.randoms(use_true_random=True))
def test_the_widths_are_the_best_that_fit(share, scale, random):
    weights = {name: random.randint(scale, 20 * scale) for name in "abcde"}
    sizes = {name: {width: width * count + 7 for width in range(1, 5)} for name, count in weights.items()}
    worth = {name: 10 ** random.uniform(-6, -2) for name in weights}
    costs = {name: {width: worth[name] / 4**width for width in range(1, 5)} for name in weights}
    limit = int(sum(each[1] + share * (each[4] - each[1]) for each in sizes.values()))

    def total(table, widths):
        return sum(table[name][width] for name, width in zip(weights, widths, strict=True))

    best = min(total(costs, each) for each in itertools.product(range(1, 5), repeat=5) if total(sizes, each) <= limit)
    chosen = list(cheapest(costs, sizes, limit).values())
    assert total(sizes, chosen) <= limit
    assert total(costs, chosen) <= 1.002 * best


def test_a_model_with_no_backward_pass_still_gets_its_bits(qkit, llama, text, tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("derivative for this is not implemented")

    monkeypatch.setattr(costs, "output_costs", refuse)
    report = qkit("quantize", llama, "-o", tmp_path, "--bits", 2.5, "--calibration", text, "--effort", "fast").out
    assert "no backward pass (derivative for this is not implemented)" in report
    assert float(report.partition("a mean of ")[2][:5]) == pytest.approx(2.5, abs=0.05)


def test_fractional_bits_go_where_they_matter(qkit, tmp_path, text):
    source = save_tiny("mixtral", tmp_path / "source")
    model = load(source)
    for module in (model.model.layers[0].self_attn.o_proj, model.model.layers[1].self_attn.o_proj):
        module.weight.data *= 4 if module is model.model.layers[0].self_attn.o_proj else 1 / 16
    model.save_pretrained(source)
    options = "--calibration", text, "--effort", "fast", "--head-bits", 16, "--embedding-bits", 16
    report = qkit("quantize", source, "-o", tmp_path / "out", "--bits", 2.75, *options).out
    parts = packed_parts(load(tmp_path / "out"))
    formats = {name: module.parts[part].format for name, (module, part) in parts.items()}
    layers = json.loads((tmp_path / "out/qkit_report.json").read_text())["layers"]
    bits = sum(formats[name].spec.code.K * layer["weights"] for name, layer in layers.items())
    assert (mean := bits / sum(layer["weights"] for layer in layers.values())) == pytest.approx(2.75, rel=0.01)
    assert f"a mean of {mean:.3f} bits" in report
    assert [formats[f"model.layers.{i}.self_attn.v_proj"].spec.code.K for i in range(2)] == [4, 2]

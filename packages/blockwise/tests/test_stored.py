"""Stored forms. The files in `data` were written once, by the version or the peer they name: never regenerate them."""

import copy
import json

import pytest
import qkit_blockwise as qb
import torch
from helpers import DATA, DEVICE, FAMILIES, assert_near, assert_same, parameters, randn, train
from safetensors.torch import load, load_file, save

SHAPES = (9, 32), (5,)


def saved_optimizers(writer):
    """For each family: `state_dict` and `parameters` after two steps of `train`, and the parameters `after` a third."""
    return torch.load(DATA / f"optimizers-{writer}.pt", weights_only=True)


@pytest.mark.parametrize("writer", ["v1", "bitsandbytes-0.50.2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_saved_optimizers_go_on_as_their_writer_did(writer, family):
    saved = saved_optimizers(writer)[family]
    ps = [torch.nn.Parameter(p.to(DEVICE, copy=True)) for p in saved["parameters"]]
    optimizer = FAMILIES[family](ps, lr=123.0)
    optimizer.load_state_dict(saved["state_dict"])
    train(optimizer, 1, 2)
    for p, before, after in zip(ps, saved["parameters"], saved["after"], strict=True):
        assert_near(p.cpu() - before, after - before, 1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_we_save_what_bitsandbytes_saves(family):
    def outline(state):
        if isinstance(state, dict):
            return {key: outline(value) for key, value in state.items()}
        return (state.dtype, state.shape) if torch.is_tensor(state) else state

    theirs = saved_optimizers("bitsandbytes-0.50.2")[family]["state_dict"]
    options = {"optim_bits": 32 if family in ("LAMB", "LARS") else 8, "min_8bit_size": 256}
    ours = train(FAMILIES[family](parameters(*SHAPES), lr=0.01, weight_decay=0.1, **options), 2).state_dict()
    assert outline(ours["state"]) == outline(theirs["state"])
    assert ours["param_groups"][0].items() >= (theirs["param_groups"][0] | {"format_version": 1}).items()


def inner(saved):
    return saved["state"][0]["__bnb_optimizer_quant_state__"]


DAMAGE = {
    "format_version must be one of 1, got 2": lambda saved: saved["param_groups"][0].update(format_version=2),
    r"groups of \[2\] parameters": lambda saved: saved["param_groups"][0]["params"].pop(),
    r"\['absmax1'\] must have shape \[2\]": lambda saved: inner(saved).update(absmax1=torch.zeros(3)),
    r"\['state2'\] must be a tensor": lambda saved: inner(saved).pop("state2"),
    r"\['state1'\] must have dtype": lambda saved: inner(saved).update(state1=inner(saved)["state1"].bfloat16()),
    r"\['qmap1'\] must be create_dynamic_map": lambda saved: inner(saved)["qmap1"].neg_(),
    r"\['step'\] must be an integer": lambda saved: saved["state"][1].pop("step"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_refused_state_changes_nothing(message):
    optimizer, saved = train(qb.optim.AdamW(parameters(*SHAPES)), 1), saved_optimizers("v1")["AdamW"]["state_dict"]
    before = copy.deepcopy(optimizer.state_dict())
    DAMAGE[message](saved)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("name", ["nf4", "nested_fp4", "nested_8bit"])
def test_saved_quant_states_decode_as_they_did(name):
    tensors = load_file(DATA / "quant-states-v1.safetensors", DEVICE)
    state = qb.QuantState.from_dict({key: t for key, t in tensors.items() if key.startswith(f"{name}.weight.")}, DEVICE)
    decode = qb.dequantize_blockwise if "8bit" in name else qb.dequantize_4bit
    assert_same(decode(tensors[f"{name}.weight"], state), tensors[f"{name}.values"])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("quantize", [qb.quantize_4bit, qb.quantize_blockwise])
def test_a_quant_state_survives_both_forms(quantize, nested):
    state = quantize(
        randn(9, 64, dtype=torch.bfloat16),
        None,
        None,
        *([64, nested] if quantize is qb.quantize_4bit else [None, 64, nested]),
    )[1]
    assert qb.QuantState.from_dict(state.as_dict(), DEVICE) == state
    again = qb.QuantState.from_dict(load(save(state.as_dict(packed=True))), DEVICE)
    assert again == state
    again.absmax[0] += 1
    assert again != state


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("format_version must be one of 1, got 2", {"format_version": 2}),
        (r"unknown keys \['zero_point'\]", {"zero_point": 0}),
        (r"lacks \['nested_absmax'", {"nested_offset": 0.5}),
        ("dtype must be one of", {"dtype": "load"}),
        ("repeats a field", {"absmax": 0}),
        ("must hold a JSON object", None),
    ],
)
def test_a_damaged_quant_state_is_refused(message, change):
    stored, key = qb.quantize_nf4(randn(64))[1].as_dict(packed=True), "quant_state.bitsandbytes__nf4"
    text = json.dumps(json.loads(bytes(stored[key].tolist())) | change) if change else "{"
    with pytest.raises(ValueError, match=message):
        qb.QuantState.from_dict(stored | {key: torch.tensor(list(text.encode()), dtype=torch.uint8)}, DEVICE)

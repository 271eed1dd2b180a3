import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from qkit_modules import TrellisFormat, TrellisLinear
from qkit_modules.layers.trellis import MODES
from safetensors.torch import load_file
from tiny import rel

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "trellis_layers.json").read_text())["cases"]
TENSORS = load_file(DATA / "trellis_layers.safetensors")


def golden(name="layer_hyb_K3", device="cpu"):
    return {key: TENSORS[f"{name}/{key}"].to(device) for key in CASES[name]["tensors"]}, dict(CASES[name])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_golden_layers(name, mode, device):
    case, params = golden(name, device)
    layer = TrellisLinear.from_qtip(case, params, mode=mode)
    half = layer(case["x"])
    assert half.dtype == torch.float16
    assert rel(half, case["y"]) <= 3e-3
    x = case["x"].float().requires_grad_()
    y = layer(x)
    y.backward(case["grad_y"].float())
    dense = x @ layer.dequantize().T + case.get("bias", 0)
    for key, got in (
        ("y", y),
        ("y", dense),
        ("grad_x", x.grad),
        ("grad_SU", layer.SU.grad),
        ("grad_SV", layer.SV.grad),
    ):
        assert rel(got, case[key]) <= 1e-5
    if "tlut" in case:
        assert (layer.tlut.grad is not None) == (mode == "train-recons")  # fault 7: in the kernel layout too
    if "grad_tlut" in case and mode == "train-recons":
        assert rel(layer.tlut.grad, case["grad_tlut"]) <= 1e-5


@pytest.mark.parametrize("mode", MODES)
def test_fault_8_new_bits_and_tables_take_effect(mode, device):
    case, params = golden(device=device)
    layer, x = TrellisLinear.from_qtip(case, params, mode=mode), case["x"].float()
    with torch.no_grad():
        for change in (
            lambda: setattr(layer, "weight", layer.weight.flip(0)),
            lambda: layer.weight.neg_(),
            lambda: layer.tlut.neg_(),
        ):
            before = layer(x)
            change()
            assert rel(layer(x), x @ layer.dequantize().T + layer.bias) <= 1e-5
            assert rel(layer(x), before) > 0.1


def test_fault_9_layers_with_equal_tables_train_apart():
    case, params = golden()
    case["tlut"] = case["tlut"].float()
    trained, other = (TrellisLinear.from_qtip(case, params, mode="train-recons") for _ in range(2))
    trained(case["x"].float()).square().sum().backward()
    torch.optim.SGD(trained.parameters(), lr=0.01).step()
    assert other.tlut.grad is None
    assert torch.equal(other.tlut, case["tlut"])
    assert not torch.equal(trained.tlut, case["tlut"])


@pytest.mark.parametrize("mode", MODES)
def test_fault_10_running_leaves_the_state_dict_alone(mode):
    case, params = golden("layer_hyb_K2_rcp1")
    layer = TrellisLinear.from_qtip(case, params, mode=mode)
    before = copy.deepcopy(layer.state_dict())
    y = layer(case["x"])
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert (set(before), before["rcp"]) == ({"weight", "tlut", "SU", "SV", "code", "rcp", "tp_rank"}, 1)
    empty = TrellisLinear(layer.format, layer.format.stored(), mode=mode)
    empty.load_state_dict(before, assign=True)
    assert torch.equal(empty(case["x"]), y)


def test_a_state_dict_of_other_settings_is_refused():
    case, params = golden("layer_hyb_K2_rcp1")
    sharded, whole = (TrellisLinear.from_qtip(case | {"rcp": torch.tensor(rcp)}, params) for rcp in (1, 0))
    with pytest.raises(RuntimeError, match="rcp must be 0 for this layer's format, got 1"):
        whole.load_state_dict(sharded.state_dict())


def test_qtip_defaults_roles_and_value_bits():
    case, params = golden("layer_hyb_K2_rcp1")
    del case["rcp"], case["tp_rank"]
    assert TrellisLinear.from_qtip(case, params).format.spec.rcp == 0
    params |= {"split_for_tp": True, "K": 4, "K_v_proj": 2}
    layer = TrellisLinear.from_qtip(case, params, name="model.layers.0.mlp.down_proj")
    assert rel(layer(case["x"].float()), case["y"]) <= 1e-5
    with pytest.raises(ValueError, match=r"name must end in one of .* got None"):
        TrellisLinear.from_qtip(case, params)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"SU": None}, {}, "lacks SU"),
        ({"tlut": None}, {}, "tlut must be a tensor"),
        ({"bias": torch.zeros(3)}, {}, r"bias must have shape \[96\], got \[3\]"),
        ({}, {"K": 2}, r"trellis must have shape \[60, 32\], got \[60, 48\]"),
        ({}, {"codebook": "E8P12"}, "must name codebook 'bitshift'"),
        ({"rcp": torch.tensor(3)}, {}, "rcp must be between 0 and 2, got 3"),
    ],
)
def test_bad_qtip_layers(tensors, settings, message):
    case, params = golden()
    with pytest.raises((ValueError, TypeError), match=message):
        TrellisLinear.from_qtip({k: v for k, v in (case | tensors).items() if v is not None}, params | settings)


@pytest.mark.parametrize("mode", MODES)
def test_behaves_like_a_module(mode, device):
    case, params = golden(device=device)
    layer, x = TrellisLinear.from_qtip(case, params, mode=mode), case["x"].float()
    with torch.inference_mode():
        assert rel(layer(x.T.contiguous().T), case["y"]) <= 1e-5
    assert layer(x[:0]).shape == (0, 96)
    assert rel(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), case["y"]) <= 1e-5
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    narrow = copy.deepcopy(layer).bfloat16()
    assert torch.equal(narrow.weight, case["trellis"])
    assert rel(narrow(x.bfloat16()), case["y"]) <= 1e-2
    with pytest.raises(ValueError, match=r"mode must be one of .* got 'train'"):
        layer.mode = "train"


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_error_falls_with_every_bit(effort, device):
    weight = torch.randn(64, 64).to(device)
    packed = [TrellisFormat.plan((64, 64), bits, effort).quantize(weight, None) for bits in range(1, 9)]
    errors = [rel(TrellisLinear(each.format, each.tensors).dequantize(), weight) ** 2 for each in packed]
    assert all(4.0**-bits < error < 1.8 * 4.0**-bits for bits, error in enumerate(errors, 1)), errors


def test_layers_need_no_transformers():
    script = "import sys, qkit_modules; assert 'transformers' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout == done.stderr == b""

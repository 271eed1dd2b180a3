"""The layers of every format, alone and as experts."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from qkit_modules import (
    Experts,
    Gate,
    Linear4bit,
    Linear8bitLt,
    MoE,
    MXFP4Format,
    MXFP4Linear,
    QuantizedWeight,
    TrellisFormat,
)
from safetensors.torch import load_file
from tiny import rel
from torch import nn

GOLDEN = load_file(Path(__file__).parent / "data/layers.safetensors")


def golden(name, device):
    tensors = {key.partition("/")[2]: t.to(device) for key, t in GOLDEN.items() if key.startswith(f"{name}/")}
    return tensors, {key[3:]: t for key, t in tensors.items() if key.startswith("sd.")}


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (0, {"quant_type": "nf4"}),
        (1, {"compress_statistics": False}),
        (2, {"quant_type": "nf4", "quant_storage": torch.bfloat16}),
        (3, {"quant_type": "nf4", "compress_statistics": False}),
    ],
)
def test_linear4bit_golden(device, case, options):
    t, state = golden(f"linear4bit_{case}", device)
    loaded, made = (Linear4bit(*t["w"].shape[::-1], "bias" in state, **options).to(device, t["w"].dtype) for _ in "ab")
    loaded.load_state_dict(state)
    made.load_state_dict({"weight": t["w"]} | ({"bias": state["bias"]} if "bias" in state else {}))
    assert made.state_dict().keys() == state.keys()
    assert torch.equal(made.state_dict()["weight"].view(torch.uint8), state["weight"].view(torch.uint8))
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[t["w"].dtype]
    for layer in (loaded, made):
        y = layer(x := t["x"].clone().requires_grad_())
        assert rel(y, t["y"]) < tolerance
        assert rel(torch.autograd.grad(y, x, t["grad_y"])[0], t["grad_x"]) < tolerance
        assert rel(layer(t["x1"]), t["y1"]) < tolerance


@pytest.mark.parametrize(("case", "threshold"), [(0, 0.0), (1, 6.0)])
def test_linear8bit_golden(device, case, threshold):
    t, state = golden(f"linear8bit_{case}", device)
    loaded, made, trained = (
        Linear8bitLt(96, 24, True, keep, threshold).to(device).half() for keep in (False, False, True)
    )
    loaded.load_state_dict(state)
    for layer in (made, trained):
        layer.load_state_dict({"weight": t["w"], "bias": state["bias"]})
    torch.testing.assert_close(made.state_dict(), state, rtol=0, atol=0, check_device=False)
    for layer in (loaded, made, trained):
        assert rel(layer(t["x"]), t["y"]) < 2e-3
    trained(t["x"]).backward(t["y"] / 64)
    assert rel(trained.weight.grad, t["y"].T.float() @ t["x"].float() / 64) < 2e-3


@pytest.mark.parametrize(("name", "k"), [("moe_a", 4), ("moe_b", 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_moe_golden(device, name, k, dtype, tolerance):
    t, stacks = golden(name, device)[0], []
    for part in ("gate_up", "down"):
        blocks, scales = t[f"experts.{part}_proj_blocks"], t[f"experts.{part}_proj_scales"]
        form = MXFP4Format(blocks.shape[1], 32 * blocks.shape[2])
        stacks.append(QuantizedWeight(form, {"weight": blocks, "scales": scales}, 0.0))
    router = nn.Linear(*t["router.weight"].shape[::-1], device=device)
    router.load_state_dict({"weight": t["router.weight"], "bias": t["router.bias"]})
    experts = Experts(*stacks, Gate("gpt-oss"), t["experts.gate_up_proj_bias"], t["experts.down_proj_bias"])
    assert rel(MoE(router, experts, k).to(dtype)(t["x"].to(dtype)), t["y"]) < tolerance


def moe(form, activation=Gate(), **options):  # noqa: B008
    up, down = torch.randn(4, 96, 64) / 8, torch.randn(4, 64, 48) / 7
    biases = {"up_bias": torch.randn(4, 96), "down_bias": torch.randn(4, 64)}
    return MoE(nn.Linear(64, 4), Experts.from_weights(up, down, form, activation=activation, **biases), 2, **options)


def by_hand(layer, x, weights, ids):
    up, down = layer.experts.dequantize()
    z = torch.einsum("tknh,th->tkn", up[ids], x) + layer.experts.gate_up_proj_bias[ids]
    y = torch.einsum("tkhi,tki->tkh", down[ids], layer.experts.activation(z)) + layer.experts.down_proj_bias[ids]
    return (y * weights[..., None]).sum(1)


@pytest.mark.parametrize("form", [None, "trellis", "mxfp4", "nf4", "fp4"])
@pytest.mark.parametrize("activation", [Gate(), Gate("gpt-oss", limit=1), F.glu], ids=["swiglu", "gpt-oss", "own"])
def test_experts_and_their_gradients(device, form, activation):
    layer, x = moe(form, activation).to(device), torch.randn(9, 64, device=device, requires_grad=True)
    chosen, ids = layer.router(x).topk(2)
    got, want = layer(x), by_hand(layer, x, chosen.softmax(1), ids)
    assert rel(got, want) < 1e-4
    leaves = x, layer.router.weight, layer.experts.gate_up_proj_bias, layer.experts.down_proj_bias
    for ours, true in zip(*(torch.autograd.grad(y.square().sum(), leaves) for y in (got, want)), strict=True):
        assert rel(ours, true) < 1e-4
    assert layer(x[:0]).shape == (0, 64)
    dropped = ids.where(ids != 1, 4)  # as under expert parallelism
    assert rel(layer.experts(x, dropped, chosen), by_hand(layer, x, chosen * (ids != 1), ids)) < 1e-4


def test_a_deepseek_router_with_a_shared_expert(device):
    correction, shared = torch.tensor([0, 0, 9.0, 9]), MXFP4Linear(64, 64)
    options = {"scoring": "sigmoid", "correction": correction, "n_group": 2, "scale": 2.5, "shared": shared}
    layer, x = moe("nf4", **options).to(device), torch.randn(3, 5, 64, device=device)
    scores, ids = layer.router(x.view(15, 64)).sigmoid()[:, 2:], torch.tensor([[2, 3]] * 15, device=device)
    want = by_hand(layer, x.view(15, 64), 2.5 * scores / scores.sum(1, keepdim=True), ids).view(x.shape) + shared(x)
    assert rel(layer(x), want) < 1e-4


LAYERS = {
    "nf4": lambda: Linear4bit(64, 40, quant_type="nf4"),
    "int8": lambda: Linear8bitLt(64, 40, has_fp16_weights=False, threshold=2.0),
    "mxfp4": lambda: nn.Sequential(MXFP4Linear(64, 45), MXFP4Linear(45, 7)),
    **{f"{form} experts": lambda form=form: moe(form) for form in (None, "trellis", "mxfp4", "nf4")},
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_survives_what_torch_does_to_it(device, name):
    layer, x = LAYERS[name]().to(device), torch.randn(6, 64, device=device)
    want, state = layer(x), copy.deepcopy(layer.state_dict())
    with torch.device("meta"):
        empty, assigned = LAYERS[name](), LAYERS[name]()
    assigned.load_state_dict(state, assign=True)
    others = [LAYERS[name]().to(device), empty.to_empty(device=device)]
    for other in others:
        other.load_state_dict(state)
    for other in (*others, assigned, copy.deepcopy(layer), copy.deepcopy(layer).cpu().to(device)):
        assert torch.equal(other(x), want)
    assert rel(copy.deepcopy(layer).cpu()(x.cpu()), want.cpu()) < 1e-3
    assert rel(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), want) < 1e-6

    buffers = copy.deepcopy(dict(layer.named_buffers()))
    with torch.autocast(device, torch.bfloat16):
        low = layer(x)
    assert low.dtype == torch.bfloat16
    assert (low - want).norm(dim=1).median() < 0.03 * want.norm(dim=1).median()  # a near tie may route otherwise
    torch.testing.assert_close(dict(layer.half().type(torch.bfloat16).named_buffers()), buffers, rtol=0, atol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_cuda_graph_follows_new_inputs_and_weights(device, name):
    if device == "cpu":
        pytest.skip("needs a GPU")
    layer, other = (LAYERS[name]().to(device, torch.bfloat16).requires_grad_(False) for _ in "ab")
    layer(x := torch.randn(6, 64, device=device, dtype=torch.bfloat16))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.load_state_dict(other.state_dict())
    x.normal_()
    graph.replay()
    assert torch.equal(y, other(x))


def test_20000_experts_share_one_table_and_a_handful_of_tensors():
    form = TrellisFormat.plan((32, 32), 2, "fast")
    one = form.quantize_stack(torch.randn(1, 32, 32), [None]).tensors
    stack = QuantizedWeight(form, {k: t if k == "tlut" else t.expand(20000, *t.shape[1:]) for k, t in one.items()}, 0.0)
    experts = Experts(stack, stack, F.gelu)
    assert len(experts.state_dict()) == 14
    assert experts.up_proj_tlut.shape == (512, 2)
    x, ones = torch.randn(1, 32), torch.ones(1, 1)
    assert torch.equal(experts(x, torch.tensor([[19999]]), ones), experts(x, torch.tensor([[0]]), ones))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linear4bit(64, 8, quant_type="int4"), "quant_type must be 'nf4' or 'fp4', got 'int4'"),
        (lambda: Linear4bit(64, 8).load_state_dict(Linear4bit(32, 16).state_dict()), "weight must be stored as"),
        (lambda: MXFP4Linear(45, 8)(torch.ones(2, 64)), r"x must have shape \[..., in_features=45\]"),
        (lambda: moe("int8"), "format must be one that can hold experts, got 'int8'"),
        (lambda: Experts.from_weights(torch.ones(2, 8, 4), torch.ones(2, 4, 8)), "up and down must be"),
        (lambda: MoE(nn.Linear(64, 4), moe(None).experts, 5), "k must be between 1 and 4, got 5"),
        (lambda: MoE(nn.Linear(64, 5), moe(None).experts, 2)(torch.ones(64)), "router must give 4 logits"),
        (lambda: Gate("geglu"), "kind must be one of swiglu, gpt-oss, got 'geglu'"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        make()


@pytest.mark.parametrize("cast", [MoE.bfloat16, MoE.half, lambda layer: layer.to(torch.bfloat16)])
def test_a_cast_leaves_the_routers_correction_in_float32(cast, device):
    experts = Experts.from_weights(torch.randn(4, 64, 32), torch.randn(4, 32, 32), "nf4", activation=Gate("swiglu"))
    correction = 7 + torch.rand(4) / 4
    layer = cast(MoE(torch.nn.Linear(32, 4), experts, 2, scoring="sigmoid", correction=correction.clone())).to(device)
    assert layer.router.weight.itemsize == 2
    torch.testing.assert_close(layer.correction, correction.to(device), rtol=0, atol=0)

"""The vectors that bitsandbytes 0.50.2 produced."""

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, assert_near, assert_same, case, golden


def test_tables():
    _, t = case("tables")
    for kind in ("signed", "unsigned"):
        assert_same(qb.create_dynamic_map(kind == "signed").to(DEVICE).view(torch.int32), t[kind].view(torch.int32))
    for kind in ("nf4", "fp4"):
        assert_same(qb.get_4bit_type(kind, DEVICE).view(torch.int32), t[kind].view(torch.int32))


def check_scales(state, plain_scales, absmax, nested_absmax, offset):
    """The offset depends on the order of a sum, so nesting goes on from the stored one."""
    if state.nested:
        torch.testing.assert_close(state.offset, offset, rtol=1e-6, atol=0)
        if state.offset != offset:
            state.absmax, state.state2 = qb.quantize_blockwise(plain_scales - offset, blocksize=state.state2.blocksize)
            state.offset = offset
        assert_same(state.state2.absmax, nested_absmax)
    assert_same(state.absmax, absmax)


@golden("q8")
def test_8bit(name, backend):
    c, t = case(name)
    options = {"code": None if c["map"] == "signed" else qb.create_dynamic_map(False), "blocksize": c["blocksize"]}
    codes, state = qb.quantize_blockwise(t["x"], nested=c["nested"], **options)
    assert_same(codes, t["q"])
    plain = qb.quantize_blockwise(t["x"], **options)[1].absmax
    check_scales(state, plain, t["absmax"], t.get("nested_absmax"), t.get("nested_offset"))
    assert_same(qb.dequantize_blockwise(codes, state), t["dequant"])


@golden("q4")
def test_4bit(name, backend):
    c, t = case(name)
    options = {"blocksize": c["blocksize"], "quant_type": c["quant_type"], "quant_storage": t["packed"].dtype}
    packed, state = qb.quantize_4bit(t["x"], compress_statistics=c["nested"], **options)
    assert packed.dtype == t["packed"].dtype
    assert_same(packed.view(torch.uint8), t["packed"].view(torch.uint8))
    plain = qb.quantize_4bit(t["x"], **options)[1].absmax
    check_scales(state, plain, t["absmax"], t.get("nested_absmax"), t.get("nested_offset"))
    assert_same(qb.dequantize_4bit(packed, state), t["dequant"])


@golden("linear4bit")
def test_linear_4bit(name, matmul_backend):
    c, t = case(name)
    stored = {key.removeprefix("sd.weight."): value for key, value in t.items() if key.startswith("sd.weight.")}
    state = qb.QuantState.from_dict(stored, DEVICE)
    assert_same({key: value.to(DEVICE) for key, value in state.as_dict(packed=True).items()}, stored)
    packed, _ = qb.quantize_4bit(t["w"], quant_type=c["quant_type"], quant_storage=t["sd.weight"].dtype)
    assert_same(packed.view(torch.uint8), t["sd.weight"].view(torch.uint8))
    y = qb.matmul_4bit(t["x"].requires_grad_(), packed.t(), state, bias=t.get("sd.bias"))
    y.backward(t["grad_y"])
    assert_near(y, t["y"])
    assert_near(t["x"].grad, t["grad_x"])
    assert_near(qb.matmul_4bit(t["x1"], packed, state, bias=t.get("sd.bias")), t["y1"])


def test_int8_matmul(backend):
    _, t = case("int8_matmul")
    assert_same(qb.int8_linear_matmul(t["a"], t["b"]), t["c"])


@golden("linear8bit")
def test_linear_8bit(name, backend):
    c, t = case(name)
    assert_same(qb.int8_vectorwise_quant(t["w"])[:2], (t["sd.weight"], t["sd.SCB"]))
    want = t["x_q"], t["x_scale"], t["outlier_cols"] if c["threshold"] else None
    assert_same(qb.int8_vectorwise_quant(t["x"], c["threshold"]), want)
    assert_near(qb.int8_linear(t["x"], t["sd.weight"], t["sd.SCB"], t["sd.bias"], threshold=c["threshold"]), t["y"])


def step_by_class(c, p, grad, state, step):
    p = torch.nn.Parameter(p)
    optimizer = getattr(qb.optim, c["cls"])([p], **c["kwargs"])
    if step > 1:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"step": step - 1, **state}}})
    p.grad = grad
    optimizer.step()
    return optimizer.state[p]


def step_by_function(c, p, grad, state, step):
    named = dict(zip(("beta1", "beta2", "beta3"), (*c["betas"], 0.0), strict=False))
    named |= {key: c[key] for key in ("eps", "lr", "alpha", "weight_decay", "gnorm_scale", "max_unorm")}
    if c["bits"] == 32:
        qb.optimizer_update_32bit(c["rule"], grad, p, step=step, **state, **named)
    else:
        absent = dict.fromkeys(("state2", "qmap2", "absmax2"))
        qb.optimizer_update_8bit_blockwise(c["rule"], grad, p, step=step, **absent | state, **named)
    return state


@golden("optim")
def test_optimizers(name, backend):
    c, t = case(name)
    keys = [key for key in t if key.startswith(("state", "absmax"))]
    tables = {f"qmap{key[-1]}": qb.create_dynamic_map(key == "absmax1") for key in keys if key.startswith("absmax")}
    ways = [step_by_class] * (c["gnorm_scale"] == 1) + [step_by_function] * (not c["t_alpha"])
    assert ways
    for run in ways:
        for i in range(c["steps"]):
            before = t["p"][i - 1] if i else t["p0"]
            start = {key: t[key][i - 1].clone() if i else torch.zeros_like(t[key][0]) for key in keys}
            state = run(c, p := before.clone(), t["grad"][i], start | tables, i + 1)
            if p.dtype == torch.float32:
                assert_near(p - before, t["p"][i] - before, 1e-4)
            else:
                assert (p.view(torch.int16).int() - t["p"][i].view(torch.int16)).abs().max() <= 1
            for key in keys:
                if t[key].dtype == torch.float32:
                    assert_near(state[key], t[key][i], 1e-5)
                else:
                    apart = (state[key].int() - t[key][i]).abs()
                    assert apart.max() <= 1
                    assert apart.float().mean().item() == pytest.approx(0, abs=0.02)

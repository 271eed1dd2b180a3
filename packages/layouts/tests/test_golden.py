import pytest
import qkit_layouts as ql
import torch
from helpers import assert_same_floats, case, golden


@golden("quant")
def test_quantize(backend, device, name):
    params, t = case(name, device)
    assert t["x"].dtype == getattr(torch, params.pop("dtype"))
    data, scales = ql.quantize_mx(t["x"], **params)
    assert torch.equal(scales, t["scale"])
    axis, per_block = params["axis"], 16 if params["elem"] == "e2m1" else 32
    specified = (scales != 255).repeat_interleave(per_block, axis).narrow(axis, 0, data.shape[axis])
    assert torch.equal(data.view(torch.uint8) * specified, t["q"] * specified)


@golden("dequant")
def test_dequantize(backend, device, name):
    params, t = case(name, device)
    assert_same_floats(ql.dequantize_mx(t["q"], t["scale"], dtype=getattr(torch, params["dtype"])), t["y"])


def check_both_ways(layout, t):
    swizzled = layout.swizzle_data(t["x"])
    assert torch.equal(swizzled, t["y"])
    assert swizzled.movedim(layout.mx_axis, -1).is_contiguous()
    assert torch.equal(layout.unswizzle_data(t["y"]), t["x"])


@golden("value_swizzle")
def test_value_layout(backend, device, name):
    params, t = case(name, device)
    check_both_ways(ql.HopperMXValueLayout(t["x"].shape, **params), t)


@golden("scale_swizzle")
def test_scale_layout(backend, device, name):
    params, t = case(name, device)
    check_both_ways(ql.HopperMXScaleLayout(t["x"].shape, **params), t)


@golden("moe")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_gpt_oss_layer(matmul_backend, device, name, dtype, tolerance):
    p, t = case(name, device)
    up, down = (
        ql.MXFP4Weight.pack(t[f"experts.{part}_proj_blocks"], t[f"experts.{part}_proj_scales"])
        for part in ("gate_up", "down")
    )
    logits, ids = t["logits"].topk(p["k"])
    gates, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=p["E"])
    gated = {"activation": "gpt-oss", "alpha": p["alpha"], "limit": p["limit"]}
    x, weights = t["x"].to(dtype), logits.softmax(1).flatten()[gates]
    h = ql.grouped_mxfp4_matmul(x, up, counts, gather=gates, top_k=p["k"], bias=t["experts.gate_up_proj_bias"], **gated)
    rows = ql.grouped_mxfp4_matmul(h, down, counts, bias=t["experts.down_proj_bias"], gate_weights=weights)
    y = torch.zeros_like(t["y"]).index_add(0, gates // p["k"], rows.float())
    assert (y - t["y"]).norm() / t["y"].norm() < tolerance

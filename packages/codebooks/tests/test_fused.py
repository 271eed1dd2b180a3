"""Layers that share an input, with a norm, a sum or a gate before them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import HYB, LATTICE, assert_rows_close, random_layer
from qkit_codebooks import Code, MatrixSpec, TrellisLayer, fused_trellis_linear, reference
from qkit_codebooks._gpu.cuda import factored as cuda_layers
from qkit_codebooks._gpu.cuda import tall as cuda_tall
from qkit_codebooks._runtime.cards import card_of


def layers_for(n, outputs, device, code=LATTICE[3], bias=True):
    specs = [MatrixSpec(code, m, n) for m in outputs]
    layers = [TrellisLayer(*random_layer(spec, device), spec) for spec in specs]
    return layers if bias else [layer._replace(bias=None) for layer in layers]


def steps_for(kind, x):
    norm = {"norm": torch.randn(x.shape[-1]).to(x), "eps": 1e-5}
    added = {"residual": torch.randn_like(x), "alpha": 0.25}
    return {"plain": {}, "gated": {"gated": True}, "norm": norm, "sum": added, "sum and norm": added | norm}[kind]


def check(x, layers, steps):
    got, total = fused_trellis_linear(x, layers, **steps)
    assert torch.equal(total, reference.fused_trellis_linear(x, layers, **steps)[1])
    want = reference.fused_trellis_linear(total.float(), layers, **steps | {"residual": None})[0]
    sizes = [layer.spec.out_features for layer in layers]
    for own, wanted in zip(got.split(sizes, -1), want.split(sizes, -1), strict=True):
        assert_rows_close(own, wanted)


def test_the_reference_is_the_steps_of_a_decoder_block(device):
    layers, (x, residual) = layers_for(64, (32, 96), device), torch.randn(2, 3, 64, device=device)
    norm, weight = torch.randn(64, device=device), torch.eye(64, device=device)
    weight = torch.cat([reference.trellis_linear(weight, *layer[:4], None, layer.spec) for layer in layers], 1).T
    bias, total = torch.cat([layer.bias for layer in layers]), residual + x / 2
    normed = total * (total.square().mean(-1, keepdim=True) + 0.1).rsqrt() * norm
    got = reference.fused_trellis_linear(x, layers, residual=residual, alpha=0.5, norm=norm, eps=0.1)
    torch.testing.assert_close(got, (F.linear(normed, weight, bias), total), rtol=1e-4, atol=1e-4)
    got = reference.fused_trellis_linear(torch.cat([x, residual], -1), layers, gated=True)[0]
    torch.testing.assert_close(got, F.linear(x * x.sigmoid() * residual, weight, bias), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["plain", "gated", "norm", "sum", "sum and norm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_prologue(kind, dtype, device):
    x = torch.randn(2, 3, 2 * 192 * (1 + (kind == "gated")), device=device, dtype=dtype)[..., ::2]
    check(x, layers_for(192, (128, 64, 320), device), steps_for(kind, x))


# Tile heights that are ragged, unequal within a launch, and the most; Hadamard factors that are not symmetric.
@pytest.mark.parametrize(
    ("n", "outputs", "kind"),
    [
        (4096, (4096, 1024, 1024), "sum and norm"),
        (4096, (11008, 11008), "norm"),
        (11008, (4096,), "gated"),
        (2880, (5120, 64), "sum and norm"),
        (28672, (128,), "gated"),
        (64, (32768,), "plain"),
    ],
)
def test_real_sizes_on_the_tuned_kernels(n, outputs, kind, device):
    if device.type != "cuda":
        pytest.skip("CUDA C++ needs a GPU")
    layers = layers_for(n, outputs, device, HYB[2] if kind == "norm" else LATTICE[4], bias=n == 2880)
    # An error grows with its column's scale. Among millions, Gaussian scales would let rounding alone pass the limit.
    layers = [layer._replace(SV=layer.SV.sign() * (0.5 + torch.rand_like(layer.SV)) / n**0.5) for layer in layers]
    for rows in (1, 16, 41, 100, 300, 1100):
        x = torch.randn(rows, n * (1 + (kind == "gated")), device=device, dtype=torch.float16)
        assert cuda_layers.covers(x, layers)
        check(x, layers, steps_for(kind, x))


@pytest.mark.parametrize("code", [LATTICE[3], HYB[2], Code(12, 7, 1, "lattice", 9)], ids=["3 bits", "2 bits", "7 bits"])
@pytest.mark.parametrize("tokens", [*cuda_tall.TILINGS, None])
def test_each_product_for_many_rows(code, tokens, device, monkeypatch):
    if not card_of(device).is_hopper:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(cuda_tall, "_fastest", lambda *_: tokens)
    monkeypatch.setattr(cuda_tall, "MOST_ROWS", 4096)
    layers = [layer._replace(SV=layer.SV.sign() / 27) for layer in layers_for(704, (320, 64, 576), device, code)]
    for rows in (33, 301, 4095):  # ragged in every direction; at the last, a block takes tiles of several matrices
        x = torch.randn(rows, 704, device=device, dtype=torch.float16)
        check(x, layers, steps_for("sum and norm", x))


def test_the_product_for_many_rows_is_left_to_others_where_it_has_few_tiles():
    assert cuda_tall._fastest(2048, 4096, (11008, 11008), 132) == 256
    assert cuda_tall._fastest(64, 4096, (4096,) * 3, 132) == 64
    assert cuda_tall._fastest(64, 8192, (1024,), 132) is None
    assert cuda_tall._fastest(256, 8192, (1024,), 132) is None


@pytest.mark.parametrize("kind", ["plain", "norm"])
def test_rows_of_any_size_do_not_affect_each_other(kind, device):
    x = torch.randn(5, 128, device=device) * torch.tensor([[1e-15], [1], [1e15], [1], [0]], device=device)
    x, layers = x.bfloat16(), layers_for(128, (64, 192), device, bias=False)
    x[1, 7], steps = torch.nan, steps_for(kind, x)
    got, want = (
        fused_trellis_linear(x, layers, **steps)[0],
        reference.fused_trellis_linear(x.float(), layers, **steps)[0],
    )
    assert got[1].isnan().all()
    assert_rows_close(got[[0, 2, 3, 4]], want[[0, 2, 3, 4]])


def test_layers_that_the_kernels_cannot_join(device):
    x = torch.randn(3, 64, device=device, dtype=torch.float16)
    unlike = layers_for(64, (64,), device) + layers_for(64, (50,), device, HYB[2], bias=False)
    for layers in (unlike, layers_for(64, (64,) * 4, device)):
        check(x, layers, steps_for("sum and norm", x))
        assert fused_trellis_linear(x[:0], layers)[0].shape == (0, sum(each.spec.out_features for each in layers))


def test_gradients_and_tracing(device):
    layers, x = layers_for(64, (64, 64), device), torch.randn(3, 64, device=device, dtype=torch.float16)
    steps = steps_for("sum and norm", x)
    traced = torch.compile(lambda x: fused_trellis_linear(x, layers, **steps), fullgraph=True, backend="aot_eager")
    assert_rows_close(traced(x)[0], reference.fused_trellis_linear(x, layers, **steps)[0])
    x.requires_grad_()
    got, want = (
        torch.autograd.grad(run(x, layers, **steps)[0].sum(), x)[0]
        for run in (fused_trellis_linear, reference.fused_trellis_linear)
    )
    assert_rows_close(got, want)


def test_bad_arguments(device):
    layers, x = layers_for(64, (32,), device), torch.randn(3, 64, device=device)
    for arguments, steps, message in (
        ((x, []), {}, "layers must be at least one"),
        ((x, layers + layers_for(32, (32,), device)), {}, r"equal in_features, got \[32, 64\]"),
        ((x, layers[0]), {}, "sequence of TrellisLayer"),
        ((x, layers), {"gated": True}, r"\[..., 128\] for gates and ups, got \[3, 64\]"),
        ((x.repeat(1, 2), layers), {"gated": True, "norm": x[0]}, "must be None when gated"),
        ((x, layers), {"residual": x[:2]}, r"residual must have shape \[3, 64\]"),
        ((x, layers), {"residual": x.half()}, "residual must have the dtype of x"),
        ((x, layers), {"norm": x}, r"norm must have shape \[64\]"),
        ((x, layers), {"eps": -1.0}, "eps not negative, got 1.0 and -1.0"),
        ((x, [layers[0]._replace(SV=x[0])]), {}, r"SV must have shape \[32\]"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            fused_trellis_linear(*arguments, **steps)


@pytest.mark.parametrize("kind", ["plain", "gated", "sum and norm"])
def test_it_is_an_op_like_the_others(kind, device):
    layers = layers_for(128, (64, 192), device)
    x = torch.randn(2, 3, 256 if kind == "gated" else 128, device=device, dtype=torch.float16)
    steps = {"gated": False, "residual": None, "alpha": 1.0, "norm": None, "eps": 1e-6} | steps_for(kind, x)
    *columns, specs = map(list, zip(*layers, strict=True))
    arguments = x, *steps.values(), *columns, [spec.key for spec in specs]
    torch.library.opcheck(torch.ops.qkit_codebooks.fused_trellis_linear.default, arguments)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x: fused_trellis_linear(x, layers, **steps), fullgraph=True, backend=backend)
    assert all(map(torch.equal, compiled(x), fused_trellis_linear(x, layers, **steps)))

"""The byte-sum layer in integers: here, with VNNI and without, and in a C++ harness for other processors."""

import ctypes
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import qkit_codebooks
import torch
from helpers import assert_rows_close, random_layer, rel
from qkit_codebooks import Code, MatrixSpec, TrellisLayer, cpu_product, exl3_spec, reference, trellis_linear
from qkit_codebooks._cpu import kernels
from qkit_codebooks._runtime import native

pytestmark = pytest.mark.skipif(os.environ.get("QKIT_TEST_DEVICE", "cpu") != "cpu", reason="it is for a CPU")
on_each_build = pytest.mark.parametrize("backend", native.BUILDS, indirect=True)
CODES = [Code(L, K, 1 + (K <= 4), "bytesum", 0) for K in range(1, 9) for L in (12, 16)] + [Code(10, 3, 2, "bytesum", 0)]
SPECS = [MatrixSpec(code, 150, 300 + 64 * (i % 3), "blocks") for i, code in enumerate(CODES)]
SPECS += [exl3_spec("mul1", K, 130, 380) for K in (1, 1.5, 2.5, 3, 3.5, 4)]
SPECS += [replace(SPECS[10], blocks=(1, 0))]
ROWS = 1, 2, 7, 140


def limit(spec, rows, planes=1, in_bytes=False):
    """Of the error. `mul1` goes unrounded, and a lone row meets the hash's own bytes."""
    if in_bytes and rows > 16 and spec.code.V == 2:
        return 8e-3  # a step of 6, in weights whose spread is 234
    if rows * planes == 1 and spec.code.V == 2:
        return 8e-4
    return 4e-4 if spec.code.decode_mode == "mul1" else 1e-4 if planes == 1 else 2e-6


def exact(x, layer, spec):
    return reference.trellis_linear(x.double(), *layer, spec)


def through(product, x):
    rows, y = torch.empty(len(x), product.row_bytes, dtype=torch.uint8), torch.empty(len(x), product.outputs)
    native.call("qkit_bytesum_linear", product.address, x, len(x), rows, y)
    return y


@on_each_build
@pytest.mark.parametrize("vnni", [False, True], ids=["plain", "vnni"])
def test_every_code_at_every_row_count(backend, vnni, monkeypatch):
    if vnni and not (backend == "avx512" and kernels.has_vnni()):
        pytest.skip("needs AVX-512 with VNNI")
    monkeypatch.setattr(kernels, "has_vnni", lambda: vnni)
    for spec in SPECS:
        layer, x = random_layer(spec, "cpu"), torch.randn(max(ROWS), spec.in_features)
        product, want = cpu_product(TrellisLayer(*layer, spec)), exact(x, layer, spec)
        for rows in ROWS:
            in_bytes = backend != "portable" and not vnni
            assert rel(through(product, x[:rows]), want[:rows]) < limit(spec, rows, in_bytes=in_bytes), (spec, rows)
        assert rel(trellis_linear(x[:1], *layer, spec), want[:1]) < limit(spec, 1, 2), spec


@on_each_build
@pytest.mark.parametrize("frame", [((8, 0, 0, 0), (0, 0, 0, 8)), ((2, 2, 2, 2), (2, 2, 2, 2))])
def test_no_sum_overflows_and_no_size_is_lost(backend, frame):
    """Every byte is zero, and so as far from its centre as can be, and the transformed inputs are all alike."""
    spec = MatrixSpec(Code(16, 4, 2, "bytesum", 0, frame=frame), 64, 512, "blocks")
    layer = torch.zeros(spec.trellis_shape, dtype=torch.int16), None, torch.ones(512), torch.ones(64), None
    x = torch.zeros(4, 512).index_fill_(1, torch.arange(0, 512, 128), 1) * torch.tensor([[1], [-1e30], [1e-25], [0]])
    product, want = cpu_product(TrellisLayer(*layer, spec)), exact(x, layer, spec)
    for got in (
        through(product, x),
        through(product, x.repeat(5, 1))[:4],
        torch.cat([through(product, row[None]) for row in x]),
    ):
        assert ((got - want).norm(dim=1) <= 1e-3 * want.norm(dim=1)).all()


@on_each_build
def test_a_row_that_is_not_finite_gives_nan_and_spares_the_others(backend):
    layer, x = random_layer(spec := SPECS[6], "cpu"), torch.randn(3, spec.in_features)
    x[0, 5], x[1, 290] = torch.inf, torch.nan
    product = cpu_product(TrellisLayer(*layer, spec))
    for times in 1, 6:
        assert through(product, x.repeat(times, 1)).isnan().float().mean(1).tolist() == [1, 1, 0] * times
    assert all(through(product, row[None]).isnan().all() for row in x[:2])
    assert_rows_close(trellis_linear(x, *layer, spec)[2:], exact(x[2:], layer, spec))


def test_other_codes_have_no_product_and_wrong_tensors_are_refused():
    spec = exl3_spec("mcg", 4, 128, 128)
    assert cpu_product(TrellisLayer(*random_layer(spec, "cpu"), spec)) is None
    trellis, _, SU, SV, _ = random_layer(spec := SPECS[0], "cpu")
    with pytest.raises(ValueError, match="SU must have shape"):
        cpu_product(TrellisLayer(trellis.expand(2, -1, -1), None, SU, SV, None, spec))


@pytest.mark.peer
@pytest.mark.parametrize(
    ("compiler", "runner"),
    [(["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"]), (["g++", "-DQKIT_LANES=16", "-Wno-psabi"], [])],
    ids=["neon", "sixteen lanes"],
)
def test_the_harness(compiler, runner, tmp_path):
    """`nox -s neon` runs it."""
    assert all(map(shutil.which, (compiler[0], *runner))), f"needs {compiler[0]} and {runner}"
    sources, program = Path(qkit_codebooks.__file__).parent / "_cpu", tmp_path / "harness"
    subprocess.run(
        [*compiler, "-O2", "-std=c++17", f"-I{sources}", Path(__file__).with_name("harness.cpp"), "-o", program],
        check=True,
    )
    for spec in SPECS:
        layer, x = random_layer(spec, "cpu"), torch.randn(max(ROWS), spec.in_features)
        for rows in ROWS:
            sizes = torch.tensor([rows, *spec.shape, *spec.blocks])
            tensors = sizes, kernels._fields(spec), layer[0], *layer[2:], x[:rows]
            given = b"".join(ctypes.string_at(t.data_ptr(), t.nbytes) for t in tensors)
            output = subprocess.run([*runner, program], input=given, capture_output=True, check=True).stdout
            got = torch.frombuffer(bytearray(output), dtype=torch.float32).view(rows, -1)
            assert rel(got, exact(x[:rows], layer, spec)) < limit(spec, rows, in_bytes=not runner), (spec, rows)

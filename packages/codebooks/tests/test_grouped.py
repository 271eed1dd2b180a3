"""Stacked experts, against one dense layer for each row."""

import pytest
import torch
from helpers import HYB, LATTICE, assert_rows_close, random_matrix, skip_bfloat16_in_interpreter
from qkit_codebooks import Code, MatrixSpec, grouped_trellis_linear, grouped_trellis_matmul, reference

SPEC = MatrixSpec(LATTICE[2], 40, 48)  # padded on both sides
OPS = torch.ops.qkit_codebooks


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


def random_stack(spec, experts, device):
    """trellis, tlut, SU, SV and bias."""
    (m, n), shape = spec.shape, (experts, *spec.trellis_shape)
    trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)
    SU, SV, bias = (torch.randn(experts, size, device=device) for size in (n, m, m))
    return trellis, random_matrix(spec, device)[1], SU, SV / n**0.5, bias


def random_routing(counts, tokens, top_k, spare, device):
    gather = torch.cat([torch.randint(tokens * top_k, (sum(counts),)), torch.full((spare,), -1)])
    return torch.tensor(counts, dtype=torch.int32, device=device), gather.to(device, torch.int32)


def check_both(x, stack, counts, spec, gather=None, top_k=1):
    for run, exact, stored in (
        (grouped_trellis_matmul, reference.grouped_trellis_matmul, stack[:2]),
        (grouped_trellis_linear, reference.grouped_trellis_linear, stack),
    ):
        got = run(x, *stored, counts, spec, gather=gather, top_k=top_k)
        assert got.dtype == x.dtype
        assert_rows_close(got, exact(x.double(), *stored, counts, spec, gather, top_k))  # zero rows must be exact


def test_the_reference_is_a_dense_layer_for_each_row(device):
    trellis, tlut, SU, SV, bias = stack = random_stack(SPEC, 3, device)
    x = torch.randn(3, 48, dtype=torch.float64, device=device)
    routing = torch.tensor([1, 0, 2], device=device), SPEC, torch.tensor([5, 0, 3, -1], device=device), 2
    product = reference.grouped_trellis_matmul(x, trellis, tlut, *routing)
    layer = reference.grouped_trellis_linear(x, *stack, *routing)
    for row, (token, e) in enumerate([(2, 0), (0, 2), (1, 2)]):
        torch.testing.assert_close(product[row], reference.trellis_matmul(x[token], trellis[e], tlut, SPEC))
        want = reference.trellis_linear(x[token], trellis[e], tlut, SU[e], SV[e], bias[e], SPEC)
        torch.testing.assert_close(layer[row], want)
    assert not product[3].any()
    assert not layer[3].any()


@pytest.mark.parametrize(
    ("spec", "dtype", "counts"),
    [
        (SPEC, torch.float16, [0, 17, 0, 1, 0]),  # several bands of one expert, and empty experts at both ends
        (MatrixSpec(Code(12, 4, 2, "lattice", 9), 64, 64, rcp=1, tp_rank=2), torch.bfloat16, [3, 20, 8]),
        (MatrixSpec(HYB[3], 32, 64, rcp=2, tp_rank=2), torch.float32, [2, 1]),
        (MatrixSpec(Code(12, 3, 1, "3inst", 0), 10, 12, "plain", 3, 5), torch.float16, [33, 2]),  # decoded first
    ],
    ids=["ragged", "bfloat16", "float32", "plain"],
)
def test_kernels_match_the_reference(backend, device, spec, dtype, counts):
    skip_bfloat16_in_interpreter(backend, dtype)
    x = torch.randn(7, 2 * spec.in_features, device=device).to(dtype)[:, ::2]
    counts, gather = random_routing(counts, 7, 3, 2, device)
    check_both(x, random_stack(spec, len(counts), device), counts, spec, gather, 3)


def test_strided_tensors_without_gather_or_bias(backend, device):
    spec = MatrixSpec(LATTICE[2], 32, 32)
    trellis, tlut, SU, SV, _ = random_stack(spec, 260, device)  # 130 experts: the schedule takes two rounds
    counts = torch.zeros(260, dtype=torch.int64, device=device)
    counts[[2, 254, 258]] = torch.tensor([2, 1, 1], device=device)
    x = torch.randn(32, 5, device=device).half().T
    check_both(x, (trellis[::2], tlut, SU[::2], SV[::2], None), counts[::2], spec)


@pytest.mark.parametrize(("tokens", "rows"), [(0, None), (2, 0), (0, 2), (2, 2)])
def test_no_rows_to_compute(backend, device, tokens, rows):
    stack, x = random_stack(SPEC, 2, device), torch.ones(tokens, 48, device=device).half().requires_grad_()
    counts = torch.zeros(2, dtype=torch.int32, device=device)
    gather = None if rows is None else counts.new_full((rows,), -1)
    for run, stored in ((grouped_trellis_matmul, stack[:2]), (grouped_trellis_linear, stack)):
        y = run(x, *stored, counts, SPEC, gather=gather)
        assert torch.equal(y, x.new_zeros(rows or 0, 40))
    if backend != "interpreter":
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.zeros_like(x))


def test_gpu_kernels_survive_any_counts_and_indices(device):
    kernels = pytest.importorskip("qkit_codebooks._gpu.kernels")
    stack, x = random_stack(SPEC, 4, device), torch.randn(3, 48, device=device).half()
    wild, cut = (torch.tensor(counts, device=device) for counts in ([-5, 2, 2**62, 2**62], [0, 2, 4, 0]))
    gather, good = torch.tensor([0, 6, 5, -1, 2**32 + 1, 2], device=device), [0, 2, 5]
    for name, stored in (("grouped_trellis_matmul", stack[:2]), ("grouped_trellis_linear", stack)):
        got = getattr(kernels, name)(x, *stored, wild, SPEC, gather, 2)
        want = getattr(reference, name)(x.double(), *stored, cut, SPEC, gather.clamp(0, 5), 2)
        assert_rows_close(got[good], want[good])
        assert got[[1, 3, 4]].isnan().all()


def test_experts_are_decoded_a_slab_at_a_time(device, monkeypatch):
    grouped = pytest.importorskip("qkit_codebooks._gpu.grouped")
    monkeypatch.setattr(grouped, "SCRATCH_BYTES", 2 * 64 * 64 * 2)  # two experts
    stored, counts = random_stack(SPEC, 3, device)[:2], torch.tensor([130, 0, 260], device=device)
    x, y = (torch.randn(400, size, device=device).half() for size in (48, 40))
    want = reference.grouped_trellis_matmul(x.double(), *stored, counts, SPEC)
    assert_rows_close(grouped.grouped_trellis_matmul(x, *stored, counts, SPEC, None, 1), want)
    want = reference.grouped_transposed_matmul(y.double(), *stored, counts, SPEC)
    assert_rows_close(grouped.grouped_transposed_matmul(y, *stored, counts, SPEC), want)


@pytest.mark.parametrize("whole_layer", [False, True])
def test_gradients(backend, device, whole_layer):
    trellis, tlut, *scales = random_stack(SPEC, 3, device)
    counts, gather = random_routing([3, 0, 2], 3, 2, 1, device)
    inputs = torch.randn(4, 48, device=device), *scales * whole_layer  # the last token has no row
    run = grouped_trellis_linear if whole_layer else grouped_trellis_matmul
    grad, results = torch.randn(6, 40, device=device), []
    grad[-1] = torch.nan  # of the row that has no expert
    for function, dtype in ((run, torch.float32), (getattr(reference, run.__name__), torch.float64)):
        x, *rest = leaves = [t.to(dtype, copy=True).requires_grad_() for t in inputs]
        y = function(x, trellis, tlut, *rest, counts, SPEC, gather=gather, top_k=2)
        results.append(torch.autograd.grad(y, leaves, grad.to(dtype)))
    for got, want in zip(*results, strict=True):
        assert_rows_close(got, want)


def test_opcheck_and_compile(device):
    trellis, tlut, *scales = random_stack(SPEC, 3, device)
    counts, gather = random_routing([3, 0, 2], 3, 2, 1, device)
    x, *scales = (t.requires_grad_() for t in (torch.randn(3, 48, device=device), *scales))
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    for op, arguments in (
        (OPS.grouped_trellis_matmul, (x, trellis, tlut, counts, SPEC.key, gather, 2)),
        (OPS.grouped_trellis_linear, (x, trellis, tlut, *scales, counts, SPEC.key, gather, 2)),
        (OPS.grouped_transposed_matmul, (torch.randn(6, 40, device=device), trellis, tlut, counts, SPEC.key)),
    ):
        torch.library.opcheck(op, arguments, test_utils=checks)

    def both(x, counts, gather):
        y = grouped_trellis_linear(x, trellis, tlut, *scales, counts, SPEC, gather=gather, top_k=2)
        return y + grouped_trellis_matmul(x, trellis, tlut, counts, SPEC, gather=gather, top_k=2)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for tokens in (3, 7):  # the second is traced with symbolic sizes
        x = torch.randn(tokens, 48, device=device, requires_grad=True)
        routing = random_routing([tokens, 0, 2], tokens, 2, 1, device)
        got, want = compiled(x, *routing), both(x, *routing)
        torch.testing.assert_close(got, want)
        for pair in zip(*(torch.autograd.grad(y.sum(), (x, *scales)) for y in (got, want)), strict=True):
            assert_rows_close(*pair)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 1, 48)}, ValueError, r"x must have shape \[tokens, in_features=48\], got \[2, 1, 48\]"),
        ({"trellis": torch.ones(16, 32).short()}, ValueError, r"trellis must have shape \[experts > 0, 16, 32\]"),
        ({"SU": torch.ones(48)}, ValueError, r"SU must have shape \[2, 48\], got \[48\]"),
        ({"bias": torch.ones(3, 40)}, ValueError, r"bias must have shape \[2, 40\]"),
        ({"counts": torch.ones(2)}, TypeError, "counts must be int16, int32 or int64, got torch.float32"),
        ({"counts": torch.tensor([1])}, ValueError, r"counts must have shape \[2\]"),
        ({"counts": torch.tensor([-1, 1])}, ValueError, "counts must not be negative, got -1"),
        ({"counts": torch.tensor([2, 1])}, ValueError, "counts must add up to at most the 2 rows, got 3"),
        ({"gather": torch.tensor([0, 4]), "top_k": 2}, ValueError, r"gather must lie in \[0, 4\) .*, got 4"),
        ({"gather": torch.tensor([[0, 1]])}, ValueError, r"gather must have shape \[rows\]"),
        ({"top_k": 2}, ValueError, "without gather it must be 1, got 2"),
        ({"tlut": torch.ones(512, 2, requires_grad=True)}, RuntimeError, r"pass tlut.detach\(\)"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("trellis", "tlut", "SU", "SV", "bias"), random_stack(SPEC, 2, "cpu"), strict=True))
    arguments |= {"x": torch.ones(2, 48), "counts": torch.tensor([1, 1]), "spec": SPEC}
    with pytest.raises(error, match=message):
        grouped_trellis_linear(**arguments | change).sum().backward()


# One count for each tiling of the CUDA kernel, and one for decoding first.
@pytest.mark.parametrize("counts", [[1, 0, 9, 1], [17, 0, 9, 16], [70, 32, 1, 0], [500, 0, 129, 1]], ids=sum)
@pytest.mark.parametrize(("K", "shape"), [(2, (5760, 2880)), (4, (1024, 512))])
def test_cuda_graph_sees_new_routing_and_weights(gpu, K, shape, counts):
    spec = MatrixSpec(Code(12, K, 2, "lattice", 9), *shape)

    def draw(counts):
        x = torch.randn(9, shape[1], device=gpu).bfloat16()
        return x, *random_stack(spec, 4, gpu), *random_routing(counts, 9, 4, 1, gpu)

    held, fresh = draw(counts), draw(counts)

    def step():
        for old, new in zip(held, fresh, strict=True):
            old.copy_(new)  # written by the kernels just before ours, which may start early
        return grouped_trellis_linear(*held[:-1], spec, gather=held[-1], top_k=4)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    for old, new in zip(fresh, draw(counts[::-1]), strict=True):
        old.copy_(new)
    graph.replay()
    assert_rows_close(y, reference.grouped_trellis_linear(fresh[0].double(), *fresh[1:-1], spec, fresh[-1], 4))


def test_a_stack_above_2_to_the_31_elements(gpu, backend):
    spec = MatrixSpec(LATTICE[4], 1024, 1024)
    experts = 2**31 // (1024 * 1024 // 4) + 2
    if torch.cuda.mem_get_info(gpu)[0] < 6 << 30:
        pytest.skip("needs 6 GB of GPU memory")
    counts = torch.zeros(experts, dtype=torch.int32, device=gpu)
    counts[0] = counts[-1] = 2
    check_both(torch.randn(4, 1024, device=gpu).half(), random_stack(spec, experts, gpu), counts, spec)


def test_bfloat16_gradient_at_a_real_size(gpu):
    spec = MatrixSpec(LATTICE[2], 1024, 512)
    stored, counts = random_stack(spec, 3, gpu)[:2], torch.tensor([140, 0, 7], device=gpu)
    x = torch.randn(150, 512, device=gpu).bfloat16().requires_grad_()
    grad = torch.randn(150, 1024, device=gpu).bfloat16()
    (got,) = torch.autograd.grad(grouped_trellis_matmul(x, *stored, counts, spec), x, grad)
    assert_rows_close(got, reference.grouped_transposed_matmul(grad.double(), *stored, counts, spec))

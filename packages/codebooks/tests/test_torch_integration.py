"""The operations as citizens of torch: opcheck, torch.compile, autocast, streams and CUDA graphs."""

import pytest
import torch
from helpers import LATTICE, assert_rows_close, random_layer
from qkit_codebooks import Code, Codebook, MatrixSpec, hadamard, reference, trellis_linear, trellis_matmul
from qkit_codebooks._runtime import cards, nvrtc

SPEC = MatrixSpec(LATTICE[2], 48, 96)
OPS = torch.ops.qkit_codebooks


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


def test_opcheck(device):
    trellis, *floats = random_layer(SPEC, device)
    x, tlut, *scales = (t.float().requires_grad_() for t in (torch.randn(3, 96, device=device), *floats))
    torch.library.opcheck(OPS.hadamard, (x, True))
    torch.library.opcheck(OPS.viterbi, (x.detach(), tlut.detach(), 2, None))
    torch.library.opcheck(OPS.decode_matrix, (trellis, tlut, SPEC.key, torch.float32))
    torch.library.opcheck(OPS.trellis_matmul, (x, trellis, tlut, SPEC.key))
    torch.library.opcheck(OPS.trellis_linear, (x, trellis, tlut, *scales, SPEC.key))


def test_compiles_as_one_graph(device):
    layer, book = random_layer(SPEC, device), Codebook(8, 2, 2, "lut", 8).to(device)

    def everything(x):
        y = trellis_linear(hadamard(x), *layer, SPEC) + trellis_matmul(x, *layer[:2], SPEC)
        return y, book.unpack(book.pack(book.quantize(x)[1]), 96)

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for batch in (2, 5):
        x = torch.randn(batch, 96, device=device, requires_grad=True)
        got, want = compiled(x), everything(x)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y, _ in (got, want)))


def test_autocast_changes_nothing(device):
    layer, x = random_layer(SPEC, device), torch.randn(200, 96, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = trellis_linear(x, *layer, SPEC)
    assert torch.equal(y, trellis_linear(x, *layer, SPEC))


@pytest.mark.parametrize("batch", [1, 200])
def test_cuda_graph_sees_new_inputs_and_weights(gpu, batch):
    layer, x = random_layer(SPEC, gpu), torch.randn(batch, 96, device=gpu).half()
    fresh, book = random_layer(SPEC, gpu), Codebook(12, 2, 2, "lattice", 9).to(gpu)

    def step():
        for old, new in zip(layer, fresh, strict=True):
            old.copy_(new)  # written by the kernels just before ours, which may start early
        return trellis_linear(x, *layer, SPEC), trellis_matmul(x, *layer[:2], SPEC), book.quantize(x)[1]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, product, states = step()
    for _ in range(3):
        for old, new in zip((x, *fresh), (torch.randn_like(x), *random_layer(SPEC, gpu)), strict=True):
            old.copy_(new)
        graph.replay()
        assert_rows_close(y, reference.trellis_linear(x.double(), *fresh, SPEC))
        assert_rows_close(product, reference.trellis_matmul(x.double(), *fresh[:2], SPEC))
        assert torch.equal(states, book.quantize(x)[1])


def test_reduce_overhead_mode_with_cold_caches(gpu):
    spec = MatrixSpec(LATTICE[2], 416, 608)  # sizes of no other test
    layer, x = random_layer(spec, gpu), torch.randn(2, 608, device=gpu).half()
    compiled = torch.compile(lambda x: trellis_linear(x, *layer, spec), fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        assert_rows_close(compiled(x), reference.trellis_linear(x.double(), *layer, spec))


def test_three_launches_on_the_current_stream_and_no_host_sync(gpu):
    spec = MatrixSpec(LATTICE[4], 256, 512)
    layer, x = random_layer(spec, gpu), torch.randn(16, 512, device=gpu).bfloat16()
    expected = trellis_linear(x, *layer, spec)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)
        late.copy_(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            y = trellis_linear(late, *layer, spec)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert torch.equal(y, expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trellis_linear(x, *layer, spec)
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_more_than_2_to_the_31_weights(gpu, dtype):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GB of free GPU memory")
    spec, tail = MatrixSpec(LATTICE[4], 2**18 + 2**16, 2**14), MatrixSpec(LATTICE[4], 32, 2**14)
    trellis = torch.randint(-(2**15), 2**15, spec.trellis_shape, dtype=torch.int16, device=gpu)
    tlut, x = torch.randn(512, 2, device=gpu).half(), torch.randn(100, 2**14, device=gpu).to(dtype)
    expected = reference.trellis_matmul(x.double(), trellis[-tail.trellis_shape[0] :], tlut, tail)
    for batch in (1, 100) if dtype == torch.float16 else (1,):
        assert_rows_close(trellis_matmul(x[:batch], trellis, tlut, spec)[:, -32:], expected[:batch])


def test_a_card_refuses_launches_past_its_limits(device, monkeypatch):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    from qkit_codebooks._gpu.cuda.matmul import plan_decode
    from qkit_codebooks._gpu.triton.grouped import decoded_matmul

    small = cards.CARDS["sm_86"]._replace(shared_bytes=40_000, emulated=True)
    monkeypatch.setattr(cards, "card_of", lambda device: small)
    x = torch.zeros(128, 256, device=device, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="decode needs 106,496 bytes of shared memory, but sm_86 allows 40,000"):
        nvrtc.load(plan_decode(Code(11, 2, 2, "lattice", 9), x.dtype, x.dtype, cards.CARDS["sm_90"]), x.device)
    with pytest.raises(RuntimeError, match="decoded_kernel needs 65,536 bytes"):
        decoded_matmul(x, x[None], 0, x.new_zeros(1, 4, dtype=torch.int32), x.new_empty(128, 128))

"""opcheck, torch.compile, autocast, streams and CUDA graphs."""

import contextlib

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, assert_near, assert_same, gpu_only, parameters, randint8, randn, train
from qkit_blockwise._quantize import coded_4bit
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

OPS = torch.ops.qkit_blockwise


def test_opcheck():
    x, bias, counts = (
        randn(5, 64).requires_grad_(),
        randn(2, 8).requires_grad_(),
        torch.tensor([2, 1], device=DEVICE),
    )
    stack = coded_4bit("B", *qb.quantize_nf4(randn(2, 8, 64), compress_statistics=True), False)
    dense, w = coded_4bit("B", *qb.quantize_nf4(randn(8, 64)), False), randint8(8, 64)
    step = (
        randn(9),
        randn(9),
        randn(9),
        *[None] * 6,
        torch.tensor(0.1),
        2,
        "lion",
        [0.9, 0.99, *[0.0] * 4, 1.0, 0.0],
        False,
        None,
    )
    for op, arguments in [
        (OPS.table, (x.detach(), "nf4")),
        (OPS.encode, (x.detach(), None, "nf4", 64)),
        (OPS.decode, (*stack, torch.float16)),
        (OPS.matmul_4bit, (x, None, None, None, 1, False, *dense)),
        (OPS.matmul_4bit, (x, bias, counts, counts.repeat(2), 2, False, *stack)),
        (OPS.int8_matmul, (w, w)),
        (OPS.int8_quantize, (x.detach(), 2.0)),
        (OPS.int8_linear, (x, w, randn(8), None, 2.0)),
        (OPS.update, step),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def everything(x, w, counts):
    packed, state = qb.quantize_nf4(w, compress_statistics=True, quant_storage=torch.bfloat16)
    codes, scales, _ = qb.int8_vectorwise_quant(w)
    return (
        qb.dequantize_blockwise(*qb.quantize_blockwise(x, blocksize=64)),
        qb.dequantize_4bit(packed, state),
        qb.matmul_4bit(x, packed.t(), state),
        qb.grouped_matmul_4bit(x, *qb.quantize_fp4(w.view(2, 16, 64)), counts),
        qb.int8_linear_matmul(codes, codes),
        qb.int8_linear(x, codes, scales, threshold=2.0),
    )


def inputs(rows=5):
    return (
        randn(rows, 64, dtype=torch.bfloat16),
        randn(32, 64, dtype=torch.bfloat16),
        torch.tensor([2, 3], device=DEVICE),
    )


def test_one_compiled_graph_with_gradients():
    torch._dynamo.reset()
    compiled = torch.compile(everything, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    for rows in (5, 9):
        x, *others = inputs(rows)
        got, want = compiled(x.requires_grad_(), *others), everything(x, *others)
        assert_same(got, want)
        assert_near(*(torch.autograd.grad(sum(ys[i].sum() for i in (2, 3, 5)), x)[0] for ys in (got, want)))


def adam_step(p, g, m, v, step, lr):
    qb.optimizer_update_32bit("adam", g, p, m, 0.9, 1e-8, step, lr, v, 0.99)


def test_a_changing_rate_and_count_do_not_compile_again():
    torch._dynamo.reset()
    compiled = torch.compile(adam_step, fullgraph=True, backend=(counter := CompileCounterWithBackend("aot_eager")))
    ours = [randn(50), randn(50), *torch.zeros(50, device=DEVICE).repeat(2, 1)]
    ours, plain = ([tensor.clone() for tensor in ours] for _ in range(2))
    for step in range(1, 9):
        compiled(*ours, step, 0.1 / step)
        adam_step(*plain, step, 0.1 / step)
    assert_same(ours, plain)
    assert counter.frame_count <= 2  # once for the first values, and once for any


def test_a_compiled_training_step_may_call_the_classes():
    torch._dynamo.reset()
    (p,), (q,), counter = parameters((4096,)), parameters((4096,)), CompileCounterWithBackend("aot_eager")
    ours, plain = qb.optim.AdamW8bit([p]), qb.optim.AdamW8bit([q])
    compiled = torch.compile(lambda: (p.grad.mul_(2), ours.step()), backend=counter)
    for step in range(1, 5):
        ours.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.1 / step
        p.grad = randn(4096)
        q.grad = 2 * p.grad
        compiled()
        plain.step()
    assert_same(p, q)
    assert counter.frame_count == 1


def test_tracers_see_the_op_though_eager_calls_skip_the_dispatcher():
    (packed, state), x = qb.quantize_nf4(randn(8, 64)), randn(2, 64)
    graph = make_fx(lambda x: qb.matmul_4bit(x, packed, state))(x)
    assert_same(graph(2 * x), qb.matmul_4bit(2 * x, packed, state))
    assert qb.matmul_4bit(x.to("meta"), packed.to("meta"), state.to("meta")).shape == (2, 8)


def test_autocast_and_inference_mode_change_nothing():
    arguments = randn(130, 64), *inputs()[1:]
    with torch.autocast(DEVICE), torch.inference_mode():
        got = everything(*arguments)
    assert_same(got, everything(*arguments))


def test_the_default_dtype_and_device_change_nothing():
    def run(ps):
        return everything(*arguments), qb.optim.LAMB8bit(ps).step(), ps

    arguments, (ps, qs) = inputs(), (parameters((4096,), (4096,)) for _ in range(2))
    for p in *ps, *qs:
        p.grad = p.detach().cos()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = run(ps)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(got, run(qs))


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@gpu_only
def test_a_cuda_graph_replays_on_new_data():
    def run(x, w, counts, p, lr, m, v):
        adam_step(p, x.float(), m, v, 3, lr)
        return *everything(x, w, counts), p, m, v

    def fresh():
        return [*inputs(), randn(5, 64), randn().abs(), randn(5, 64), randn(5, 64).abs()]

    run(*(static := fresh()))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(*static)
    for old, new in zip(static, arguments := fresh(), strict=True):
        old.copy_(new)
    graph.replay()
    with no_host_sync():
        want = run(*arguments)
    assert_same(results, want)


@gpu_only
def test_products_in_a_chain_wait_for_each_other():
    (packed, state), x = qb.quantize_nf4(randn(4096, 4096) / 64), randn(1, 4096, dtype=torch.bfloat16)

    def chain(pause):
        y = x
        for _ in range(12):
            y = qb.matmul_4bit(y, packed, state)
            pause()
        return y

    want = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = chain(int)
    graph.replay()
    assert_same(got, want)


@gpu_only
def test_a_step_neither_synchronises_nor_compiles_again(monkeypatch):
    import triton

    optimizer = train(qb.optim.LAMB8bit(parameters((4096,), (0,), (5000,), (4096,), (32,))), 1)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("a kernel was compiled"))
    with no_host_sync():
        for step in range(2, 20):
            optimizer.param_groups[0]["lr"] = 1 / step
            optimizer.step()
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device=DEVICE), optimizer.step()  # an empty graph would warn


@gpu_only
def test_a_step_makes_no_copy_of_the_state():
    optimizer = train(qb.optim.AdamW8bit(parameters((2**22,))), 1)
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**16


@gpu_only
def test_tensors_on_two_devices_are_refused():
    packed, state = qb.quantize_nf4(randn(8, 64))
    with pytest.raises(ValueError, match="must be on cpu"):
        qb.matmul_4bit(torch.ones(1, 64), packed, state)
    with pytest.raises(ValueError, match="must be on cuda"):
        qb.dequantize_4bit(packed, state.to("cpu"))

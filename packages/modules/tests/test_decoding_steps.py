"""The Triton kernels between a block's products, against their references. On a CPU they run in the interpreter."""

import pytest
import torch
from qkit_modules import gating
from qkit_modules.decoding import Attention, Projection, ops, reference, storage
from qkit_modules.decoding.parts import Cache, DeltaRule, Latent

kernels = pytest.importorskip("qkit_modules.decoding._gpu.kernels", reason="needs triton")
gate = pytest.importorskip("qkit_modules.gating._gpu.kernels").gate

# Of an entry, against the largest in its row. Attention rounds q, k, the softmax and the result.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


@pytest.fixture(params=["tuned", "triton"])
def each_kernel(request, device, monkeypatch):
    """On a GPU, a step's attention has a kernel in CUDA and one in Triton."""
    if request.param == "triton":
        monkeypatch.setattr(kernels.step, "takes", lambda *_: False)
    elif device == "cpu":
        pytest.skip("needs a GPU")
    else:
        monkeypatch.setattr(kernels.step, "_DENSE_PLACES", 0)


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request, device):
    if device == "cpu" and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter gets bfloat16 wrong")
    return request.param


def assert_close(got, want):
    assert got.shape == want.shape
    assert ((got - want).abs() <= TOLERANCE[got.dtype] * want.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize("n", [2, 100, 2880])
def test_norm_and_gate(n, dtype, device):
    x, residual = torch.randn(2, 3, 2, 2 * n, device=device, dtype=dtype)[..., ::2]
    weight = torch.randn(n, device=device)
    for added in (None, residual.contiguous()):
        got = kernels.add_norm(x, added, 0.3, weight, 0.01)
        want = reference.add_norm(x.float(), None if added is None else added.float(), 0.3, weight, 0.01)
        assert_close(torch.cat(got, -1), torch.cat(want, -1))
    for activation in (gating.SWIGLU, gating.GELU, gating.Activation(True, False, 1.702, 0.7)):
        assert_close(gate(x, activation), gating.reference.gate(x.float(), activation))
    assert gate(x * torch.nan, activation).isnan().all()
    assert gate(x[:0], activation).shape == (0, 2, n // 2)


@pytest.mark.parametrize("shape", [(1, 2880), (2, 2, 100), (0, 64)])
def test_a_routers_logits(shape, dtype, device):
    x, weight, bias = (torch.randn(each, device=device, dtype=dtype) for each in (shape, (9, shape[-1]), 9))
    for given, added in (x, None), (x.float(), bias):
        want = reference.logits(x, weight.float(), None if added is None else added.float())
        assert_close(kernels.logits(given, weight, added), want)


def new_cache(attention, padding, capacity, dtype, device):
    """Slots start as NaN, so that reading one too many shows."""
    shape = 2, len(padding), attention.kv_heads, capacity, attention.width
    turns = torch.arange(capacity)[:, None] * 0.7 ** torch.arange(attention.width // 2)
    numbers = range(len(padding)), [0] * len(padding), padding, [0] * shape[1] * shape[2]
    counters = (torch.tensor(each, dtype=torch.int32, device=device) for each in numbers)
    angles = torch.cat([turns.cos(), turns.sin()], 1).to(device)
    return Cache([torch.full(shape, torch.nan, dtype=dtype, device=device)], angles, *counters)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window", "extras", "padding", "chunks"),
    [
        (2, 2, 128, 1 << 30, False, [0], [1, 1, 140, 1, 1]),  # Llama: an empty past, then one of several spans
        (6, 2, 24, 1 << 30, True, [0, 69, 3], [1, 66, 5, 1]),  # ragged everything; a chunk of padding alone
        (8, 1, 64, 70, True, [9], [150, 1, 2, 1]),  # gpt-oss: a window of two tiles
        (2, 1, 256, 1, False, [0, 1], [3, 1]),
        (32, 32, 128, 1 << 30, False, [0], [2100, 1, 1]),
        (64, 8, 64, 1 << 30, True, [0, 700], [1500, 1, 1]),
    ],
)
def test_attention(heads, kv_heads, width, window, extras, padding, chunks, dtype, device, each_kernel):
    if device == "cpu" and heads >= 32:
        pytest.skip("too large for the interpreter")
    more = [1 + torch.randn(size, device=device, dtype=dtype) / 3 for size in (heads, width, width)] + [0.01]
    attention = Attention(heads, kv_heads, width, width**-0.5, window, *(more if extras else ()))
    ours, exact = (new_cache(attention, padding, sum(chunks), each, device) for each in (dtype, torch.float32))
    for tokens in chunks:
        qkv = torch.randn(len(padding), tokens, (heads + 2 * kv_heads) * width, device=device, dtype=dtype)
        got = kernels.attend(qkv, attention, ours.states[0], ours)
        assert_close(got, reference.attend(qkv.float(), attention, exact.states[0], exact))
        for cache in (ours, exact):
            cache.filled.add_(tokens)
    assert_close(ours.states[0], exact.states[0])
    assert not ours.arrivals.any()


@pytest.mark.parametrize(
    ("width", "settings"),
    [
        (32, {"rotated": 0}),
        (24, {"rotated": 8, "table": 16, "gated": True}),
        (64, {"rotated": 32, "paired": True, "norms_values": True}),
        (512, {"keys_as_values": True, "norms_values": True, "window": 30}),
    ],
)
def test_each_variant_of_attention_and_a_block_that_shares_its_keys(width, settings, dtype, device, each_kernel):
    norms = (1 + torch.randn(width, device=device) / 3 for _ in range(2))
    attention = Attention(4, 2, width, width**-0.5, 1 << 30, None, *norms, 0.01)._replace(**settings)
    ours, exact = (new_cache(attention, [0, 3], 75, each, device) for each in (dtype, torch.float32))
    for tokens in (1, 70, 1):
        for each, heads in (attention, attention.places[1] + 2), (attention._replace(shares=0), attention.places[0]):
            qkv = torch.randn(2, tokens, heads * width, device=device, dtype=dtype)
            got = kernels.attend(qkv, each, ours.states[0], ours)
            assert_close(got, reference.attend(qkv.float(), each, exact.states[0], exact))
        for cache in (ours, exact):
            cache.filled.add_(tokens)


def packed(attention, bits, padding, capacity, places, device):
    """With a balance that is far from neutral, and a cache whose scales start as NaN."""
    balance = torch.randn(3, attention.kv_heads, attention.width, device=device) / 2
    attention = attention._replace(bits=bits, balance=torch.cat([balance[:1].exp(), balance[1:]]))
    shape, dtype = storage.layout(attention, len(padding), places, None)
    cache = new_cache(attention, padding, capacity, torch.float32, device)
    return attention, cache._replace(states=[torch.full(shape, 255, dtype=dtype, device=device)])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "settings", "padding", "chunks"),
    [
        (2, 1, 128, {}, [0], [1, 140, 1]),
        (6, 2, 24, {"rotated": 8, "table": 16, "gated": True, "sinks": True}, [0, 9], [1, 6, 25, 1]),
        (4, 1, 64, {"window": 20, "paired": True, "norms_values": True, "sinks": True}, [3], [30, 30, 1, 30, 1]),
        (2, 1, 512, {"keys_as_values": True}, [0], [3, 1]),
        (32, 8, 128, {}, [0], [2100, 1, 3000, 1]),
        (14, 2, 256, {"rotated": 64, "table": 32, "gated": True, "window": 600}, [0, 5], [700, 1, 700, 1]),
        (32, 32, 96, {}, [0, 700] * 5, [900, 1]),
        (48, 2, 256, {"window": 1000}, [0, 5], [1100, 1, 1100, 1]),
    ],
)
def test_attention_over_a_packed_cache(
    bits, heads, kv_heads, width, settings, padding, chunks, dtype, device, each_kernel
):
    """A number near a boundary may round either way, so storing and reading are each held to the reference alone."""
    if device == "cpu" and (heads > 8 or (dtype == torch.float16 and width != 24)):
        pytest.skip("too slow in the interpreter")
    sinks, q_norm, k_norm = (1 + torch.randn(size, device=device) / 3 for size in (heads, width, width))
    attention = Attention(heads, kv_heads, width, width**-0.5, q_norm=q_norm, k_norm=k_norm, eps=0.01)
    attention = attention._replace(**settings | {"sinks": sinks if "sinks" in settings else None})
    places = min(sum(chunks), attention.window + max(chunks))
    dense, exact = attention, new_cache(attention, padding, sum(chunks), torch.float32, device).states[0]
    attention, cache = packed(attention, bits, padding, sum(chunks), places, device)
    ours, theirs, spread = cache.states[0], cache.states[0].clone(), attention.balance[0]
    for tokens in chunks:
        qkv = torch.randn(len(padding), tokens, (attention.places[1] + kv_heads) * width, device=device, dtype=dtype)
        got = kernels.attend(qkv, attention, ours, cache)
        want = reference.attend(qkv.float(), attention._replace(shares=0), ours, cache)
        kind = torch.bfloat16 if dtype.itemsize == 2 and device == "cuda" else dtype  # that of its products
        assert_close(got.to(kind), want)
        assert torch.equal(kernels.attend(qkv, attention._replace(shares=0), ours, cache), got)
        reference.attend(qkv.float(), attention, theirs, cache)
        reference.attend(qkv.float(), dense, exact, cache)
        span = int(cache.filled[0]), int(cache.filled.add_(tokens)[0]), cache.padding
        true, units = storage.read(exact, dense, *span), torch.stack([spread, spread**0])[:, None, :, None]
        error, usual = (((storage.read(each, attention, *span) - true) / units).norm() for each in (ours, theirs))
        assert error <= 1.01 * usual + TOLERANCE[kind] / 4 * (true / units).norm()
    ratios = storage.planes(ours)[1] / storage.planes(theirs)[1]
    assert (ratios - 1).abs().nanmedian() <= TOLERANCE[kind] / 8


@pytest.mark.parametrize(("bits", "error"), [(8, 0.007), (4, 0.11)])
def test_a_packed_cache_keeps_outliers_and_every_size(bits, error, device):
    attention, cache = packed(Attention(8, 8, 128, 1.0), bits, [0], 64, 64, device)
    attention.balance[0], attention.balance[1:] = 1, 0
    x = torch.randn(2, 1, 8, 64, 128, device=device) * torch.logspace(-9, 9, 64, device=device)[:, None]
    x[..., 5] *= 30
    x[..., 0, :], x[..., 1, 7] = 0, torch.nan
    storage.write(cache.states[0], attention, 0, cache.padding, *x)
    got = storage.read(cache.states[0], attention, 0, 64, cache.padding)
    assert not got[..., 0, :].any()
    assert got[..., 1, :].isnan().all()
    assert (((got - x).norm(dim=-1) / x.norm(dim=-1))[..., 2:].mean((0, 1, 2)) <= error).all()
    assert cache.states[0].nbytes == x.numel() * (bits + 0.25) / 8


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("module", [kernels, reference], ids=["kernels", "reference"])
def test_a_ring_gives_what_a_whole_cache_does(module, bits, device, monkeypatch):
    """Some chunks fit beside the window, and some do not."""
    monkeypatch.setitem(ops.OPS, torch.empty(0, device=device).device, module)
    attention, chunks = Attention(2, 1, 16, 0.25, 10), (30, 1, 7, 1, 20, 1)
    whole = new_cache(attention, [0, 4], sum(chunks), torch.float32, device)
    ring = whole.states[0][:, :, :, :16].clone()
    if bits < 16:
        ring = packed(attention, bits, [0, 4], 1, 16, device)[1].states[0]
        attention, whole = packed(attention, bits, [0, 4], sum(chunks), sum(chunks), device)
    whole.slots.copy_(torch.tensor([1, 0]))
    for tokens in chunks:
        qkv = torch.randn(2, tokens, 64, device=device)
        assert_close(ops.attend(qkv, attention, ring, whole), ops.attend(qkv, attention, whole.states[0], whole))
        whole.filled.add_(tokens)


@pytest.mark.parametrize(("heads", "rank", "rotated", "paired"), [(3, 24, 8, False), (20, 512, 64, True)])
def test_latent_attention(heads, rank, rotated, paired, dtype, device):
    latent = Latent(1 + torch.randn(rank, device=device) / 3, 0.01, rank**-0.5, rotated, paired)
    chunks = (1, 300, 1, 1) if device == "cuda" else (1, 34 if rank < 512 else 2, 1)
    cache = new_cache(Attention(1, 1, rotated, 1.0), [0, 2], sum(chunks), dtype, device)
    cache.slots.copy_(torch.tensor([2, 0]))
    ours, exact = (torch.full((3, sum(chunks), rank + rotated), torch.nan, device=device) for _ in range(2))
    ours = ours.to(dtype)
    for tokens in chunks:
        shapes = (heads, 2, tokens, rank), (2, tokens, heads, 8 + rotated), (2, tokens, rank + rotated)
        inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
        got = kernels.attend_latent(*inputs, latent, ours, cache)
        assert_close(got, reference.attend_latent(*(each.float() for each in inputs), latent, exact, cache))
        cache.filled.add_(tokens)
    assert_close(ours[::2], exact[::2])


@pytest.mark.parametrize(("heads", "key_heads", "key_width", "width"), [(2, 1, 12, 20), (32, 16, 128, 128)])
def test_the_delta_rule(heads, key_heads, key_width, width, dtype, device):
    if device == "cpu" and heads == 32:
        pytest.skip("too large for the interpreter")
    features = 2 * key_heads * key_width + heads * width
    sizes = features + heads * width, 2 * heads
    order = torch.cat([torch.randperm(size) for size in sizes]).to(device, torch.int32)
    taps, rates, bias, norm = (torch.randn(shape, device=device) for shape in ((features, 4), heads, heads, width))
    rule = DeltaRule(order, taps, rates.square(), bias, norm, 0.01, key_heads, key_width)
    cache = new_cache(Attention(1, 1, 2, 1.0), [0, 2], 1, dtype, device)
    cache.slots.copy_(torch.tensor([2, 0]))
    ours, exact = (
        torch.full((3, heads * key_width * width + 3 * features), torch.nan, device=device) for _ in range(2)
    )
    for tokens in (1, 2, 66, 1):
        inputs = [torch.randn(2, tokens, size, device=device, dtype=dtype) for size in sizes]
        got = kernels.delta_rule(*inputs, rule, ours, cache)
        assert_close(got, reference.delta_rule(*(each.float() for each in inputs), rule, exact, cache))
        cache.filled.add_(tokens)
    assert_close(ours[::2], exact[::2])


@pytest.mark.parametrize("attend", [kernels.attend, reference.attend], ids=["kernels", "reference"])
def test_each_row_has_its_own_position_and_slot(attend, device):
    attention, lengths = Attention(4, 2, 32, 0.2), (70, 3, 3, 20)
    texts = [torch.randn(1, length + 3, 256, device=device) for length in lengths]
    alone = [new_cache(attention, [0], 80, torch.float32, device) for _ in texts]
    wants = [reference.attend(text, attention, own.states[0], own) for text, own in zip(texts, alone, strict=True)]
    shared, slots = new_cache(attention, [0] * 6, 80, torch.float32, device), (5, 1, 2, 0)

    def step(rows, starts, count):
        numbers = [slots[row] for row in rows], starts, [0] * len(rows)
        cache = Cache([], shared.angles, *torch.tensor(numbers, dtype=torch.int32, device=device), shared.arrivals)
        qkv, want = (
            torch.cat([each[row][:, at : at + count] for row, at in zip(rows, starts, strict=True)])
            for each in (texts, wants)
        )
        assert_close(attend(qkv, attention, shared.states[0], cache), want)

    for row, length in enumerate(lengths):
        step([row], [0], length)
    step(range(4), lengths, 2)
    step([3, 0, 1, 2], [22, 72, 5, 5], 1)
    assert shared.states[0][:, 3:5].isnan().all()


@pytest.mark.parametrize(
    ("outputs", "shape"), [(8192, (1, 1, 512)), (8192, (512,)), (8192, (2, 512)), (8193, (1, 512))]
)
def test_a_large_dense_head(outputs, shape, device):
    head, x = torch.nn.Linear(512, outputs, bias=False, device=device), torch.randn(shape, device=device)
    torch.testing.assert_close(Projection(head)(x), (x.double() @ head.weight.double().T).float())


@pytest.mark.parametrize("tokens", [1, 5])
def test_the_steps_are_ops_like_the_others(tokens, device):
    x, weight = torch.randn(2, tokens, 64, device=device), torch.randn(64, device=device)
    attention = Attention(2, 1, 16, 0.25, 4, weight[:2], weight[:16], weight[16:32], 0.01)
    cache = new_cache(attention, [0, 1], 8, x.dtype, device)
    for op, arguments in (
        (torch.ops.qkit_modules.add_norm, (x, None, 1.0, weight, 0.01)),
        (torch.ops.qkit_modules.add_norm, (x, x.flip(0), 0.5, weight, 0.01)),
        (torch.ops.qkit_modules.logits, (x, x[0].clone(), None)),
        (torch.ops.qkit_modules.gate, (x, *gating.GELU)),
        (torch.ops.qkit_modules.attend, (x, cache.states[0].zero_(), *cache[1:], *attention)),
    ):
        torch.library.opcheck(op.default, arguments)

    def block(x):
        return gating.gate(ops.attend(ops.add_norm(x, None, 1.0, weight, 0.01)[0], attention, cache.states[0], cache))

    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))

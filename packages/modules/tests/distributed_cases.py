"""What each rank does in test_distributed.py. Every rank also works out the one-process result for itself."""

import copy
import datetime
import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed_ranks import DEVICE
from qkit_modules import (
    Exl3Format,
    Experts,
    FP4Format,
    Gate,
    Int8Format,
    Linear8bitLt,
    MoE,
    MXFP4Format,
    NF4Format,
    TrellisFormat,
    TrellisLinear,
)
from qkit_modules.distributed import ColwiseParallel, ExpertParallel, RowwiseParallel, parallelize
from qkit_modules.hf.experts import dense_stack, is_experts, stack_names
from qkit_modules.hf.swap import swap_in
from qkit_modules.integrations.transformers.quantizer import mark_quantized
from qkit_modules.layers import linear_for
from safetensors.torch import load_file
from tiny import rel, tiny_model
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

DATA = Path(__file__).parent / "data"
CLOSE = 1e-5 if DEVICE == "cpu" else 1e-4  # float32, summed in another order
PLANS = {
    "trellis": lambda shape: TrellisFormat.plan(shape, 2, "fast"),
    "bytesum": lambda shape: TrellisFormat.plan(shape, 3, "fast", "bytesum"),
    "nf4": lambda shape: NF4Format(*shape, nested=True),
    "fp4": lambda shape: FP4Format(*shape),
    "mxfp4": lambda shape: MXFP4Format(*shape),
    "int8": lambda shape: Int8Format(*shape),
}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.dtype != torch.int16:
        return tensor.full_tensor()
    as_bytes = DTensor.from_local(tensor.to_local().view(torch.uint8), tensor.device_mesh, tensor.placements)
    return as_bytes.full_tensor().view(torch.int16)


def held_bytes(module):
    """Of the storage, so that a view of the whole counts as the whole."""
    tensors = (t.to_local() if isinstance(t, DTensor) else t for t in (*module.parameters(), *module.buffers()))
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def assert_gradients(split, single, tolerance=CLOSE):
    wanted = {name: p.grad for name, p in single.named_parameters() if p.grad is not None}
    found = {name: p for name, p in split.named_parameters() if p.grad is not None}
    assert found.keys() == wanted.keys()
    for name, p in found.items():
        assert getattr(p.grad, "placements", None) == getattr(p, "placements", None), name
        assert (whole(p.grad) - wanted[name]).norm() <= tolerance * wanted[name].norm(), name


def packed_layer(form, shape, axis, parts=4):
    linear = nn.Linear(*shape[::-1])
    packed = PLANS[form](shape).split(axis, parts).whole.quantize(linear.weight, None)
    layer = linear_for(packed.format, packed.tensors, linear.bias)
    if form == "trellis":
        layer.mode = "train-recons"
    return layer.to(DEVICE)


def packed_model(kind, forms, **changes):
    """Its layers take these formats in turn, and its experts the first."""
    model, packed = tiny_model(kind, **{"intermediate_size": 128} | changes), {}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if is_experts(module):
            for key in stack_names(module):
                stack = dense_stack(module, key).detach()
                packed[f"{name}.{key}"] = PLANS[forms[0]](stack.shape[1:]).quantize_stack(stack, [None] * len(stack))
        elif isinstance(module, nn.Linear):
            form = PLANS[forms[len(packed) % len(forms)]](module.weight.shape)
            if isinstance(form, TrellisFormat):
                form = form.split("inputs" if name.endswith(("o_proj", "down_proj")) else "outputs", 2).whole
            packed[name] = form.quantize(module.weight, None)
    swap_in(model, packed)
    return mark_quantized(model).to(DEVICE)


def with_lora(model, targets="all-linear"):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=8, target_modules=targets, init_lora_weights=False)).train()


def tokens(seed):
    return torch.randint(256, (2, 8), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


# Tensor parallelism.


def exl3_layers(mesh):
    """Both sides are padded, but for the one that is cut. No search has half a bit, and any bits are valid."""
    size = 128 * mesh.size()
    for shape, style in (
        ((size, 100), ColwiseParallel(output_layouts=Replicate())),
        ((100, size), RowwiseParallel(input_layouts=Replicate())),
    ):
        format = Exl3Format.plan(shape, 2.5, "fast")
        words = (random(*format.spec.trellis_shape) * 1e4).to(torch.int16)
        single = linear_for(format, {"weight": words, "SU": random(shape[1]), "SV": random(shape[0])}, random(shape[0]))
        split, x = parallelize_module(copy.deepcopy(single), mesh, style), random(3, shape[1])
        assert rel(split(x), single(x)) < CLOSE
        assert split.weight.numel() == single.weight.numel() // mesh.size()
    with pytest.raises(ValueError, match="between blocks of 128, got 128"):
        Exl3Format.plan((128, 128), 4, "fast").split("inputs", 2)


def column_and_row(mesh, form):
    for axis, style in (
        ("outputs", ColwiseParallel(output_layouts=Replicate())),
        ("inputs", RowwiseParallel(input_layouts=Replicate())),
    ):
        single = packed_layer(form, (256, 256), axis)
        split = parallelize_module(copy.deepcopy(single), mesh, style)
        assert held_bytes(split) < (1 / mesh.size() + 0.15) * held_bytes(single)  # but for tables and one side's scales
        x, y = (random(2, 3, 512)[..., ::2].requires_grad_() for _ in "ab")
        got, want = split(x), single(y)
        # int8 rounds the inputs by their largest, and a rank sees only its own.
        assert rel(got, want) < (0.02 if (form, axis) == ("int8", "inputs") else CLOSE)
        for result in (got, want):
            result.backward(random(2, 3, 256, seed=1))
        assert rel(x.grad, y.grad) < CLOSE
        assert_gradients(split, single)
        assert split(x[:0]).shape == (0, 3, 256)

        state, stored = split.state_dict(), single.state_dict()
        assert torch.equal(whole(state["weight"]).flatten(), stored["weight"].flatten())
        with pytest.raises(RuntimeError, match="weight must be a DTensor cut along"):
            split.load_state_dict(stored, strict=False)
        with pytest.raises(ValueError, match=r"x must have shape \[..., in_features=256\]"):
            split(x[..., :128])


def qtip_layers(mesh):
    cases = json.loads((DATA / "trellis_layers.json").read_text())["cases"]
    tensors, done = load_file(DATA / "trellis_layers.safetensors"), set()
    for name, params in cases.items():
        case = {key: tensors[f"{name}/{key}"].to(DEVICE) for key in params["tensors"]}
        if rcp := int(case.get("rcp", 0)):
            style = ColwiseParallel if rcp == 2 else RowwiseParallel
            replicated = style(input_layouts=Replicate(), output_layouts=Replicate())
            layer = parallelize_module(TrellisLinear.from_qtip(case, params), mesh, replicated)
            assert layer.weight.numel() <= (1 / mesh.size() + 0.2) * case["trellis"].numel()  # one tile may be padding
            y = layer(x := case["x"].float().requires_grad_())
            y.backward(case["grad_y"].float())
            for key, got in {"y": y, "grad_x": x.grad, "grad_SU": layer.SU.grad, "grad_SV": layer.SV.grad}.items():
                assert rel(whole(got), case[key]) <= 1e-5, (name, key)
            done.add(rcp)
    assert done == {1, 2}


def compiled(mesh):
    single = nn.Sequential(packed_layer("trellis", (256, 256), "outputs"), packed_layer("fp4", (64, 256), "inputs"))
    single.append(moe("mxfp4").to(DEVICE))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ExpertParallel(same_tokens=True)}
    split = torch.compile(parallelize_module(copy.deepcopy(single), mesh, plan), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert rel(split(random(6, 256)), single(random(6, 256))) < CLOSE


def mixed_with_dense_layers_on_a_split_sequence(mesh):
    packed = [packed_layer("fp4", (256, 256), axis) for axis in ("outputs", "inputs")]
    single = nn.Sequential(packed[0], nn.SiLU(), nn.Linear(256, 256), nn.Linear(256, 256), packed[1]).to(DEVICE)
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "2": RowwiseParallel(),
        "3": ColwiseParallel(),
        "4": RowwiseParallel(output_layouts=Shard(0), use_local_output=False),
    }
    split = copy.deepcopy(single)
    if mesh.get_local_rank():  # by default, the first rank's weights count
        split[0].weight.zero_()
    parallelize_module(split, mesh, plan)
    x = random(6, 256).requires_grad_()
    own = x.detach().chunk(mesh.size())[mesh.get_local_rank()].requires_grad_()
    got, want = split(own).full_tensor(), single(x)
    assert rel(got, want) < CLOSE
    for result in (got, want):
        result.square().sum().backward()
    assert rel(own.grad, x.grad.chunk(mesh.size())[mesh.get_local_rank()]) < CLOSE
    assert_gradients(split, single)


MODELS = {
    "llama": (["trellis"], {}),
    "qwen3_moe": (["fp4", "mxfp4"], {"head_dim": 64, "moe_intermediate_size": 64}),  # norms that the heads share
    "deepseek_v3": (["mxfp4"], {"moe_intermediate_size": 64}),  # a key that the heads share
    "gpt_oss": (["mxfp4"], {}),  # only its experts are split
}


def whole_model(mesh, kind):
    forms, changes = MODELS[kind]
    single = packed_model(kind, forms, **changes)
    split = parallelize(copy.deepcopy(single), mesh)
    blocks = [held_bytes(model.model.layers) for model in (split, single)]
    assert blocks[0] <= (1 / mesh.size() + 0.3) * blocks[1]  # at this size, tables and routers weigh much
    got, want = (model(tokens(0), labels=tokens(0)) for model in (split, single))
    assert rel(got.logits, want.logits) < CLOSE
    for result in (got, want):
        result.loss.backward()
    assert_gradients(split, single, 10 * CLOSE)
    got, want = (model.generate(tokens(1)[:1], max_new_tokens=3, do_sample=False) for model in (split, single))
    assert torch.equal(got, want)


def split_checkpoint(mesh, folder, save):
    def built(seed):
        torch.manual_seed(seed)
        linears = [packed_layer(form, (256, 256), "inputs") for form in ("trellis", "nf4", "mxfp4")]
        return nn.Sequential(*linears, moe("trellis", 256)).to(DEVICE)

    plan = {"[012]": RowwiseParallel(input_layouts=Replicate()), "3": ExpertParallel(same_tokens=True)}
    split = parallelize_module(built(0 if save else 1), mesh, plan)
    if save:
        checkpoint.save(split.state_dict(), checkpoint_id=folder)
        return
    checkpoint.load(state := split.state_dict(), checkpoint_id=folder)
    split.load_state_dict(state)
    assert rel(split(random(6, 256)), built(0)(random(6, 256))) < CLOSE


def refusals(mesh):
    model = packed_model("llama", ["fp4"])  # o_proj's rows are one block
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"cannot split .*0.self_attn.o_proj: in_features must be a multiple of 128"):
        parallelize(model, mesh)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="num_key_value_heads must be a multiple of the 2 ranks, got 1"):
        parallelize(tiny_model("llama", num_key_value_heads=1), mesh)
    with pytest.raises(ValueError, match="out_features must be a multiple of 2 to be split in 2, got 33"):
        parallelize(tiny_model("llama", intermediate_size=33), mesh)
    with pytest.raises(ValueError, match="model must have a tp_plan or packed experts, but Linear has neither"):
        parallelize(nn.Linear(2, 2), mesh)
    with pytest.raises(ValueError, match=r"cannot split .*q_proj: .* with no adapter, got .*Lora"):
        parallelize(with_lora(packed_model("llama", ["mxfp4"])), mesh)

    column = packed_layer("trellis", (192, 64), "outputs", 3)
    odd = MoE(nn.Linear(4, 3), Experts.from_weights(torch.ones(3, 4, 4), torch.ones(3, 4, 2)), 1)
    done = parallelize_module(packed_layer("mxfp4", (64, 64), "outputs"), mesh, ColwiseParallel())
    for module, style, message in (
        (column, ColwiseParallel(), "as with tp_rank=2, got tp_rank=3: quantize the original"),
        (column, RowwiseParallel(), "split its inputs in 2, as with rcp=1, tp_rank=2, got rcp=2, tp_rank=3"),
        (done, ColwiseParallel(), "is already split"),
        (Linear8bitLt(4, 4), ColwiseParallel(), "set has_fp16_weights=False"),
        (odd, ExpertParallel(), "num_experts must be a multiple of the 2 ranks, got 3"),
        (column, ExpertParallel(), "module must be qkit's Experts or MoE, got TrellisLinear"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            parallelize_module(module.to(DEVICE), mesh, style)


# Expert parallelism.


def moe(form, hidden=64):
    up, down = torch.randn(4, 128, hidden) / 8, torch.randn(4, hidden, 64) / 8
    biases = {"up_bias": torch.randn(4, 128), "down_bias": torch.randn(4, hidden)}
    return MoE(nn.Linear(hidden, 4), Experts.from_weights(up, down, form, activation=Gate(), **biases), 2)


def experts(mesh, form):
    rank, ranks, single = mesh.get_local_rank(), mesh.size(), moe(form).to(DEVICE)
    split = parallelize_module(copy.deepcopy(single), mesh, ExpertParallel())
    assert held_bytes(split.experts) < (1 / ranks + 0.1) * held_bytes(single.experts)
    for own, stack in zip(split.experts.dequantize(), single.experts.dequantize(), strict=True):
        assert torch.equal(own, stack.chunk(ranks)[rank])

    def compare(counts, bias):
        x, grad = random(sum(counts), 64).requires_grad_(), random(sum(counts), 64, seed=1)
        own = x.detach().split(counts)[rank].requires_grad_(counts[rank] > 0)  # as `torch.empty(0, 64)` would not
        for layer in (single, split):
            layer.zero_grad()
            layer.router.bias.data.copy_(torch.tensor(bias))
        got, want = split(own), single(x)
        got.backward(grad.split(counts)[rank])
        want.backward(grad)
        assert got.shape == own.shape
        if counts[rank]:
            assert rel(got, want.split(counts)[rank]) < CLOSE
            assert rel(own.grad, x.grad.split(counts)[rank]) < CLOSE
        for p in split.router.parameters():
            dist.all_reduce(p.grad)
        assert_gradients(split, single)

    compare([9, 5, 3, 7][:ranks], [0, 0, 0, 0])
    compare([9, 5, 3, 7][:ranks], [50, 50, 0, 0])  # the last rank receives nothing
    compare([9] + [0] * (ranks - 1), [0, 0, 50, 50])  # the first only sends, and the others only receive

    split.zero_grad()
    split(random(0, 64)).sum().backward()  # no rank has anything
    assert not whole(split.experts.down_proj_bias.grad).any()

    # As transformers calls them, with some gates dropped.
    ids = torch.tensor([[0, 3], [4, 1], [2, -1], [3, 3], [-1, -1], [1, 2], [0, 1], [2, 3], [3, 0]], device=DEVICE)
    summed = parallelize_module(copy.deepcopy(single.experts), mesh, ExpertParallel(same_tokens=True))
    for layer, seed in (split.experts, rank), (summed, 0):
        results = []
        for each in (layer, single.experts):
            each.zero_grad()
            x, weights = random(9, 64, seed=seed).requires_grad_(), random(9, 2, seed=seed + 9).requires_grad_()
            (y := each(x, ids, weights)).square().sum().backward()
            results.append((y, x.grad, weights.grad))
        assert all(rel(got, want) < CLOSE for got, want in zip(*results, strict=True))
    assert_gradients(summed, single.experts)
    assert summed(x[:0], ids[:0], weights[:0]).shape == (0, 64)


def lost_rank(mesh, style, silent, folder):
    layer = moe("fp4") if style is ExpertParallel else packed_layer("fp4", (64, 256), "inputs")
    layer, x = parallelize_module(layer.to(DEVICE), mesh, style()), random(6, 64 if style is ExpertParallel else 128)
    layer(x)
    dist.barrier()
    if mesh.get_local_rank() == 1:
        while silent and not (folder / "noticed").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        if silent:
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), mesh.get_group())
        layer(x)
    finally:
        (folder / "noticed").touch()

"""What each rank does in the tests of FSDP2."""

import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
from distributed_cases import (
    CLOSE,
    PLANS,
    assert_gradients,
    held_bytes,
    packed_layer,
    packed_model,
    random,
    tokens,
    whole,
    with_lora,
)
from distributed_ranks import DEVICE
from qkit_blockwise import optim
from qkit_modules import Linear4bit, QkitConfig, quantize_model
from qkit_modules.distributed import ExpertParallel, fully_shard
from qkit_modules.layers import PackedModule
from tiny import rel, tiny_model
from torch import nn
from torch.distributed import checkpoint, fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.tensor.parallel import parallelize_module


def tunable():
    return with_lora(packed_model("llama", list(PLANS)))


def sharded(model, mesh, **options):
    for block in model.get_base_model().model.layers:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def adam(model):
    return optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=0.01, min_8bit_size=0)


def backward(model, step, ranks):
    """On these ranks' batches."""
    losses = []
    for rank in ranks:
        losses.append(model(input_ids=(ids := tokens(100 * step + rank)), labels=ids, use_cache=False).loss)
        (losses[-1] / len(ranks)).backward()
    return losses


def train(model, optimizer, steps, ranks):
    for step in steps:
        backward(model, step, ranks)
        optimizer.step()
        optimizer.zero_grad()


def adapters(model):
    return torch.cat([whole(p.detach()).flatten() for p in model.parameters() if p.requires_grad]).cpu()


def packed_bytes(model):
    return sum(held_bytes(module) for module in model.modules() if isinstance(module, PackedModule))


def kept_for_backward(model):
    """The bytes of packed weights that autograd holds on to between the two passes."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = model(input_ids=tokens(0), labels=tokens(0), use_cache=False).loss
    codes = [t for t in saved if t.dtype in (torch.uint8, torch.int8, torch.int16) and t.nbytes > 1024]
    kept = sum(t.untyped_storage().nbytes() for t in codes)
    loss.backward()
    model.zero_grad()
    return kept


def tied_table(mesh, dtype):
    def make():
        return with_lora(quantize_model(tiny_model("llama"), QkitConfig("nf4", embedding_bits=4)).to(DEVICE))

    single, model = make(), sharded(make().cpu(), mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype))
    losses = backward(model, 0, [mesh.get_local_rank()]), backward(single, 0, range(mesh.size()))
    assert rel(losses[0][0], losses[1][mesh.get_local_rank()]) < (1e-2 if dtype else CLOSE)
    assert_gradients(model, single, 0.1 if dtype else 10 * CLOSE)
    assert packed_bytes(model) < (1 / mesh.size() + 0.1) * packed_bytes(single)


def lora_steps(mesh, folder):
    from peft import PeftModel

    rank, ranks, single = mesh.get_local_rank(), mesh.size(), tunable()
    model, start = sharded(tunable().cpu(), mesh), adapters(single)
    assert packed_bytes(model) < (1 / ranks + 0.1) * packed_bytes(single)
    losses = backward(model, 0, [rank]), backward(single, 0, range(ranks))
    assert rel(losses[0][0], losses[1][rank]) < CLOSE
    assert_gradients(model, single, 10 * CLOSE)
    assert kept_for_backward(model) == 0 < kept_for_backward(single)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizers = adam(model), adam(single)
    train(model, optimizers[0], (1, 2), [rank])
    train(single, optimizers[1], (1, 2), range(ranks))
    assert rel(adapters(model) - start, adapters(single) - start) < 1e-2  # a near tie may round to another code
    assert packed_bytes(model) < (1 / ranks + 0.1) * packed_bytes(single)
    for p, state in optimizers[0].state.items():
        assert (state["state1"].dtype, state["state1"].to_local().numel()) == (torch.uint8, p.numel() // ranks)

    nans = 0
    for name, layer in single.named_modules():
        if isinstance(layer, PackedModule):  # the words are the bytes, and none has changed
            words = whole(model.get_submodule(name).weight.detach())
            assert torch.equal(words.flatten().view(torch.uint8), layer.weight.flatten().view(torch.uint8))
            nans += words.isnan().sum()
    assert nans > 0

    options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
    state = get_model_state_dict(model, options=options)
    if rank == 0:
        model.save_pretrained(folder, state_dict=state)
    dist.barrier()
    reloaded = PeftModel.from_pretrained(packed_model("llama", list(PLANS)), folder, is_trainable=True)
    assert torch.equal(adapters(reloaded), adapters(model))


def mixed_precision(mesh):
    single, policy = tunable(), fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(tunable(), mesh, mp_policy=policy)
    for each in (model, single):  # as a model may, it changes a packed layer's result in place
        each.get_base_model().model.layers[1].mlp.down_proj.base_layer.register_forward_hook(lambda *a: a[2].mul_(0.5))
    logits = model(input_ids=tokens(0)).logits
    assert logits.dtype == torch.bfloat16
    assert rel(logits, single(input_ids=tokens(0)).logits) < 0.05
    backward(model, 0, [mesh.get_local_rank()])
    backward(single, 0, range(mesh.size()))
    assert_gradients(model, single, 0.1)
    assert packed_bytes(model) < (1 / mesh.size() + 0.1) * packed_bytes(single)


def lora_beside_experts(mesh, split):
    rank, ranks = mesh.get_local_rank(), mesh.size()
    model, single = (with_lora(packed_model("mixtral", ["mxfp4"]), ["q_proj", "v_proj"]) for _ in "ab")
    if split:
        parallelize_module(model.get_base_model(), mesh, {"model.layers.*.mlp.experts": ExpertParallel()})
    sharded(model, mesh)
    losses = backward(model, 0, [rank]), backward(single, 0, range(ranks))
    assert rel(losses[0][0], losses[1][rank]) < CLOSE
    assert_gradients(model, single, 10 * CLOSE)
    assert packed_bytes(model) < (1 / ranks + 0.1) * packed_bytes(single)


def lone_layers(mesh):
    """bitsandbytes' keys, an odd number of bytes, and scales that train."""

    def built():
        torch.manual_seed(0)
        layers = Linear4bit(63, 67), Linear4bit(67, 256), packed_layer("trellis", (256, 256), "inputs")
        return nn.Sequential(*layers).to(DEVICE)

    model, single = fully_shard(built(), mesh=mesh), built()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    with pytest.raises(RuntimeError, match="weight is sharded: call the module given to fully_shard"):
        model[0].dequantize()
    got, want = model(random(6, 63)), single(random(6, 63))
    assert rel(got, want) < CLOSE
    for result in (got, want):
        result.square().sum().backward()
    assert_gradients(model, single)
    with pytest.raises(ValueError, match="dtype must be set before fully_shard"):
        model.bfloat16()
    single[2].mode = "train-fixW"
    with pytest.raises(ValueError, match="got 'train-fixW', which keeps a whole dense matrix"):
        fully_shard(single, mesh=mesh)


def doomed_run(mesh, folder):
    """Saves after two steps, and records two more, which are lost: the last rank is killed in the fifth."""
    rank, model = mesh.get_local_rank(), sharded(tunable(), mesh)
    train(model, optimizer := adam(model), (0, 1), [rank])
    checkpoint.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "step2")
    saved = adapters(model)
    train(model, optimizer, (2, 3), [rank])
    torch.save((saved, adapters(model)), folder / f"unbroken{rank}")
    dist.barrier()
    if rank == mesh.size() - 1:
        block = model.get_base_model().model.layers[0]
        block.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    train(model, optimizer, [4], [rank])


def resumed_run(mesh, folder):
    rank, model = mesh.get_local_rank(), sharded(tunable(), mesh)
    for p in model.parameters():  # so that all, packed weights too, must come from the checkpoint
        p.detach().zero_()
    state = dict(zip("mo", get_state_dict(model, optimizer := adam(model)), strict=True))
    checkpoint.load(state, checkpoint_id=folder / "step2")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    saved, unbroken = torch.load(folder / f"unbroken{rank}")
    assert torch.equal(adapters(model), saved)
    train(model, optimizer, (2, 3), [rank])
    # A GPU adds in no fixed order.
    assert rel(adapters(model) - saved, unbroken - saved) <= (0 if DEVICE == "cpu" else 1e-2)

"""DTensor parameters, on two processes of this machine."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import FAMILIES, assert_near, assert_same, cpu_only, seeded
from qkit_blockwise import optim


def shards_step_like_whole_tensors(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    # Uneven shards, an empty one, another axis, replicas; and whole blocks, where 8 bits must agree as well.
    layouts = [
        ((7, 90), Shard(0)),
        ((1, 300), Shard(0)),
        ((6, 50), Shard(1)),
        ((40,), Replicate()),
        ((4, 256), Shard(0)),
    ]
    for family, bits in ("LAMB", 32), ("AdEMAMix", 32), ("AdEMAMix", 8), ("LARS", 8):
        whole = [torch.nn.Parameter(seeded(0, shape, torch.float32)) for shape, _ in layouts]
        split = [
            torch.nn.Parameter(distribute_tensor(p.detach().clone(), mesh, [at]))
            for p, (_, at) in zip(whole, layouts, strict=True)
        ]
        optimizers = [FAMILIES[family](ps, lr=0.1, optim_bits=bits, min_8bit_size=0) for ps in (whole, split)]
        for step in range(3):
            for p, q in zip(whole, split, strict=True):
                p.grad = seeded(step + 1, p.shape, p.dtype)
                q.grad = DTensor.from_local(p.grad / 2, mesh, [Partial()])
            for optimizer in optimizers:
                optimizer.step()
        for i, (p, q) in enumerate(zip(whole, split, strict=True)):
            start = seeded(0, p.shape, p.dtype)
            assert_near(q.full_tensor() - start, p - start, 1e-4 if bits == 32 or i >= 3 else 0.05)
        if bits == 8:
            assert_same(
                optimizers[1].state[split[-1]]["absmax1"].full_tensor(), optimizers[0].state[whole[-1]]["absmax1"]
            )


def fsdp_resumes_from_a_distributed_checkpoint(mesh, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    def start():
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(70, 67), torch.nn.Linear(67, 512)), mesh=mesh)
        return model, optim.AdamW8bit(model.parameters(), lr=0.01)

    def fit(model, optimizer):
        for step in range(2):
            model(seeded(step + dist.get_rank(), (3, 70), torch.float32)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [p.full_tensor() for p in model.parameters()]

    unbroken, resumed = start(), start()
    fit(*unbroken)
    checkpoint.save(dict(zip("mo", get_state_dict(*unbroken), strict=True)), checkpoint_id=folder)
    checkpoint.load(loaded := dict(zip("mo", get_state_dict(*resumed), strict=True)), checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    assert_same(fit(*resumed), fit(*unbroken))


@cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=env) for rank in range(2)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=int(sys.argv[1]), world_size=2)
    pair = dist.device_mesh.init_device_mesh("cpu", (2,))
    shards_step_like_whole_tensors(pair)
    fsdp_resumes_from_a_distributed_checkpoint(pair, f"{sys.argv[2]}/checkpoint")
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an ordinary exit

"""LoRA on a quantized model under `DistributedDataParallel` and `DataParallel`."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed_ranks import DEVICE, RANKS, run
from qkit_modules import QkitConfig, quantize_model
from tiny import tiny_model
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainingArguments

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
WINDOWS = (torch.arange(16) * 5 + torch.arange(8)[:, None]) % 200


def adapted(form):
    model = quantize_model(tiny_model("qwen2").to(DEVICE), QkitConfig(form, effort="fast"), calibration=WINDOWS)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


def trains_like_one_process(mesh, form, folder):
    alone, model, rank = adapted(form), adapted(form), dist.get_rank()
    optimizer, tokens = torch.optim.SGD(alone.parameters(), 0.5), WINDOWS.to(DEVICE)
    for _ in range(3):
        alone(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if rank:  # DDP starts by giving every rank the first one's weights
        model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight.zero_()
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    os.environ.update({key: str(value) for key, value in ranks.items()}, MASTER_ADDR="127.0.0.1")
    plain = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    arguments = TrainingArguments(folder, max_steps=3, per_device_train_batch_size=8 // RANKS, **plain, **quiet)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": w, "labels": w} for w in WINDOWS])
    trainer.train()
    wrapped = trainer.model_wrapped if RANKS > 1 else DistributedDataParallel(model)  # Trainer leaves one rank bare
    assert isinstance(wrapped, DistributedDataParallel)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-5)

    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as broadcast:
        wrapped(tokens, labels=tokens).loss.backward()
    sent = [tensor.data_ptr() for call in broadcast.call_args_list for tensor in call.args[1]]
    assert sent == [buffer.data_ptr() for buffer in model.get_base_model().model.rotary_emb.buffers()]


@pytest.mark.parametrize("form", ["trellis", "nf4"])
def test_trainer_under_ddp(form, tmp_path):
    run(trains_like_one_process, form, str(tmp_path))


def test_data_parallel_copies_a_model_or_says_why_not(device):
    with pytest.raises(ValueError, match=r"DataParallel cannot copy .*weight between GPUs.*torchrun"):
        torch.nn.DataParallel(model := adapted("trellis")).replicate(model, [0, 1])
    if device == "cuda":  # two copies on one GPU
        model, tokens = adapted("nf4").eval(), WINDOWS.to(device)
        got = torch.nn.DataParallel(model, [0, 0])(tokens, use_cache=False).logits
        torch.testing.assert_close(got, model(tokens).logits, rtol=1e-4, atol=1e-4)

"""Runs a function on every rank: two gloo ranks on loopback, or one NCCL rank. QKIT_TEST_RANKS sets another number."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

DEVICE = os.environ.get("QKIT_TEST_DEVICE", "cpu")
RANKS = int(os.environ.get("QKIT_TEST_RANKS", 2 if DEVICE == "cpu" else 1))  # NCCL refuses two ranks on one GPU
_COLLECTIVE_SECONDS, _LAUNCH_SECONDS = 120, 300
# Imported once, by a server that forks the ranks.
_SLOW_IMPORTS = [
    "pytest",
    "qkit_modules.distributed",
    "qkit_modules.hf.swap",
    "torch.distributed.checkpoint.state_dict",
    "transformers.models.llama.modeling_llama",
    "peft",
]


def join(folder, rank, ranks):
    """Returns the mesh."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    timeout, backend = datetime.timedelta(seconds=_COLLECTIVE_SECONDS), "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    return dist.device_mesh.init_device_mesh(DEVICE, (ranks,))


def _rank(folder, rank, ranks, case, arguments):
    code = 1
    try:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        warnings.filterwarnings("error", category=UserWarning, module="qkit_.*")
        case(join(folder, rank, ranks), *arguments)
        dist.barrier()
        code = 0
    except BaseException:
        Path(folder, f"error{rank}").write_text(traceback.format_exc())
    finally:
        sys.stdout.flush()
        os._exit(code)  # gloo's threads can abort an ordinary exit


def launch(case, *arguments, ranks=RANKS):
    """Calls `case(mesh, *arguments)` in new processes. Returns each one's exit code, None if it hung, and its error."""
    context = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")  # CUDA does not survive a fork
    context.set_forkserver_preload(_SLOW_IMPORTS)
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(folder, rank, ranks, case, arguments) for rank in range(ranks)]
        processes = [context.Process(target=_rank, args=job, daemon=True) for job in jobs]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + _LAUNCH_SECONDS
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
            codes = [process.exitcode for process in processes]
        finally:
            for process in filter(context.Process.is_alive, processes):
                process.kill()
        errors = [Path(folder, f"error{rank}") for rank in range(ranks)]
        return codes, [path.read_text() if path.exists() else "" for path in errors]


def run(case, *arguments, ranks=RANKS):
    codes, errors = launch(case, *arguments, ranks=ranks)
    assert codes == [0] * ranks, f"exit codes {codes}\n" + "\n".join(errors)

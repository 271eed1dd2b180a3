"""What a run was made on, and the most that it can do."""

import platform
import statistics
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .suites import PACKAGES
from .timing import sampler


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()


def describe(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {"type": device.type, "name": name, "threads": torch.get_num_threads()}


def version_of(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    names = "torch", "triton", "transformers", *(f"qkit-{package}" for package in PACKAGES)
    return {"python": platform.python_version()} | {name: version_of(name) for name in names}


def ceilings(device: torch.device, quick: bool) -> dict[str, Any]:
    """A copy's bytes a second, read plus written, and a dense square product's FLOP/s, each in its best turn."""
    dtype, size, side = (torch.bfloat16, 2**28, 8192) if device.type == "cuda" else (torch.float32, 2**26, 2048)
    size, side = (size // 64, side // 8) if quick else (size, side)

    def seconds(run: Any) -> float:
        sample = sampler({"run": run, "bytes": None}, device, eager=False)
        return min(statistics.median(sample()) for _ in range(3))

    source, target = (torch.ones(size, dtype=dtype, device=device) for _ in range(2))
    a, b, product = torch.randn(3, side, side, dtype=dtype, device=device)
    # In a CUDA graph a plain copy is no kernel, and is slower than ours that move as much.
    copy = min(seconds(lambda: target.copy_(source)), seconds(lambda: torch.neg(source, out=target)))
    return {
        "bytes_per_second": 2 * source.nbytes / copy,
        "flops_per_second": 2 * side**3 / seconds(lambda: torch.mm(a, b.T, out=product)),
        "dtype": str(dtype).removeprefix("torch."),
    }

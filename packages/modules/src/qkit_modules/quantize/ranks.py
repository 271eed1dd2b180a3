"""Spreads a job over the processes that `torchrun` starts. Without it, there is one rank and these do nothing."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..formats import QuantizedWeight

# A rank that dies is noticed at once. This is for one that stalls, so it must outlast the search of one layer.
_TIMEOUT = timedelta(minutes=60)


class Task(NamedTuple):
    weights: int
    run: Callable[[], QuantizedWeight]


@dataclasses.dataclass
class Ranks:
    rank: int = 0
    count: int = 1
    joined: bool = False

    def gather(self, local: Any) -> list[Any]:
        """Every rank's value."""
        if not self.joined:
            return [local]
        values: list[Any] = [None] * self.count
        try:
            dist.all_gather_object(values, local)
        except RuntimeError as error:
            raise ConnectionError(f"another rank has stopped ({str(error).splitlines()[0]})") from error
        return values

    def leave(self) -> None:
        """From here on each rank is alone. It is not called after an error, when it could wait for the others."""
        if self.joined:
            dist.destroy_process_group()
        self.joined = False

    def first(self, make: Callable[[], Any]) -> Any:
        """Only rank 0 calls `make`; all get the result."""
        return self.gather(make() if self.rank == 0 else None)[0]

    def share(self, tasks: Mapping[str, Task], device: torch.device) -> dict[str, QuantizedWeight]:
        """Each task runs on one rank, the largest first and on the rank with least to do; all get every result."""
        loads, local = [0] * self.count, {}
        for name, task in sorted(tasks.items(), key=lambda item: -item[1].weights):
            loads[owner := loads.index(min(loads))] += task.weights
            if owner == self.rank:
                local[name] = task.run().to("cpu") if self.joined else task.run()
        results = {name: weight for each in self.gather(local) for name, weight in each.items()}
        return {name: results[name].to(device) for name in tasks}


def own_device(name: str) -> str:
    """Under torchrun, "cuda" means this rank's GPU."""
    return f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" and "LOCAL_RANK" in os.environ else name


def join_ranks(device: torch.device) -> Ranks:
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        return Ranks()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    return Ranks(dist.get_rank(), dist.get_world_size(), joined=True)

"""Runs many batches through a model one decoder block at a time.

Each batch is an ordinary forward call on a thread of its own, paused after every block. So the model's own code makes
the masks, the positions and whatever else its blocks hand on, and nothing here knows an architecture. Only one thread
runs at a time, so the order of all arithmetic is fixed.
"""

import contextlib
import threading
from collections.abc import Generator, Iterable
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn


class _Stop(BaseException):
    """Unwinds a forward call whose remaining work is not wanted."""


class _Batch(threading.Thread):
    def __init__(self, model: nn.Module, tokens: Tensor) -> None:
        super().__init__(daemon=True)
        self.model, self.tokens, self.threads = model, tokens, torch.get_num_threads()
        self.orders: SimpleQueue[bool] = SimpleQueue()
        self.reports: SimpleQueue[nn.Module | Exception | None] = SimpleQueue()

    def run(self) -> None:
        try:
            self.wait()
            torch.set_num_threads(self.threads)
            with torch.no_grad():
                self.model(self.tokens, use_cache=False)
            self.reports.put(None)
        except _Stop:
            pass
        except Exception as error:
            self.reports.put(error)

    def wait(self) -> None:
        if not self.orders.get():
            raise _Stop

    def advance(self) -> nn.Module | None:
        """Runs to the end of the next block and returns it, or None at the end of the model."""
        self.orders.put(True)
        if isinstance(report := self.reports.get(), Exception):
            raise report
        return report


def _pause(block: nn.Module, *_: Any) -> None:
    if isinstance(batch := threading.current_thread(), _Batch):
        batch.reports.put(block)
        batch.wait()


def blocks_in_turn(
    model: nn.Module, blocks: Iterable[nn.Module], batches: Iterable[Tensor], head: nn.Module | None = None
) -> Generator[nn.Module]:
    """Yields each block once, when every batch has just passed it. Blocks that never run come last.

    If the output `head` is among them, batches stop just before it, since all their logits would fill the memory.
    """
    waiting, threads = list(dict.fromkeys(blocks)), [_Batch(model, tokens) for tokens in batches]
    with contextlib.ExitStack() as cleanup:
        for block in waiting:
            register = block.register_forward_pre_hook if block is head else block.register_forward_hook
            cleanup.enter_context(register(_pause))
        for thread in threads:
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(thread.orders.put, False)
        while threads and waiting:
            reached = [thread.advance() for thread in threads]
            threads = [thread for thread, block in zip(threads, reached, strict=True) if block is not None]
            for block in [block for block in waiting if block in reached]:
                waiting.remove(block)
                yield block
    yield from waiting

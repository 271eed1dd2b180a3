"""Runs many batches through a model in step, a decoder block or a layer at a time.

Each batch is an ordinary forward call on a thread of its own, paused on its way. So the model's own code makes the
masks, the positions and whatever else its blocks hand on, and nothing here knows an architecture. Only one thread runs
at a time, so the order of all arithmetic is fixed.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# On a CPU, small batches stay in cache. On a GPU, each batch's thread holds a cuBLAS workspace, so they should be few.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 8192


class _Stop(BaseException):
    """Unwinds a forward call whose remaining work is not wanted."""


class Feed(NamedTuple):
    """The tokens of a batch, and the last block that they need to pass; None is for the whole model."""

    tokens: Tensor
    last: nn.Module | None = None


class Pause(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Batch(threading.Thread):
    """`pause` says where it waits; it is None before the first `advance`, and at the end of its way."""

    def __init__(self, model: nn.Module, feed: Feed) -> None:
        super().__init__(daemon=True)
        self.model, (self.tokens, self.last), self.threads = model, feed, torch.get_num_threads()
        self.pause: Pause | None = None
        self._orders: SimpleQueue[bool] = SimpleQueue()
        self._reports: SimpleQueue[Exception | None] = SimpleQueue()

    def run(self) -> None:
        try:
            self._wait()
            torch.set_num_threads(self.threads)
            with torch.no_grad(), torch.cuda.device_of(self.tokens):
                self.model(self.tokens, use_cache=False)
            self._reports.put(None)
        except _Stop:
            pass
        except Exception as error:
            self._reports.put(error)

    def _wait(self) -> None:
        if not self._orders.get():
            raise _Stop

    def pause_at(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.pause = Pause(module, args, kwargs)
        self._reports.put(None)
        self._wait()

    def advance(self) -> nn.Module | None:
        """Runs to the next pause and returns its module."""
        before, self.pause = self.pause, None
        if before and before.module is self.last:
            self.stop()
            return None
        self._orders.put(True)
        if (error := self._reports.get()) is not None:
            raise error
        return self.pause and self.pause.module

    def stop(self) -> None:
        self._orders.put(False)
        self.join()


def batches_of(windows: Tensor, device: torch.device, last: nn.Module | None = None) -> list[Feed]:
    tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
    return [Feed(part, last) for part in windows.to(device).split(max(tokens // windows.shape[1], 1))]


@contextlib.contextmanager
def diverted(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile the module's `forward` is `function`, which gets the module and its own `forward` first."""
    done = vars(module).get("forward")  # accelerate puts one there
    vars(module)["forward"] = functools.partial(function, module, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": done} if done else {})


def pause(block: nn.Module, *_: Any) -> None:
    """A forward hook."""
    if isinstance(batch := threading.current_thread(), Batch):
        batch.pause_at(block)


@contextlib.contextmanager
def started(model: nn.Module, batches: Iterable[Feed]) -> Iterator[list[Batch]]:
    threads = [Batch(model, feed) for feed in batches]
    with contextlib.ExitStack() as cleanup:
        for thread in threads:
            thread.start()
            cleanup.callback(thread.stop)
        yield threads


def blocks_in_turn(
    model: nn.Module, blocks: Iterable[nn.Module], batches: Iterable[Feed], head: nn.Module | None = None
) -> Generator[nn.Module]:
    """Yields each block once, when every batch has just passed it. Blocks that never run come last.

    If the output `head` is among them, batches stop just before it, since all their logits would fill the memory.
    """
    waiting = list(dict.fromkeys(blocks))
    with contextlib.ExitStack() as cleanup:
        for block in waiting:
            register = block.register_forward_pre_hook if block is head else block.register_forward_hook
            cleanup.enter_context(register(pause))
        threads = cleanup.enter_context(started(model, batches))
        while threads and waiting:
            reached = [thread.advance() for thread in threads]
            threads = [thread for thread in threads if thread.pause]
            for block in [block for block in waiting if block in reached]:
                waiting.remove(block)
                yield block
    yield from waiting

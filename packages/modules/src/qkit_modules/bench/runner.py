"""Checks each case, then times it. Whatever goes wrong becomes part of the report."""

import contextlib
import gc
import importlib
import importlib.util
import math
import re
import statistics
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from . import machine
from .cases import Case, CheckError, Contender, completed, contender_of, verify
from .results import FORMAT_VERSION, Report, Result, rates
from .suites import Suite
from .timing import Sampler, sampler, synchronize

_TURNS = 3, 7  # the fewest, and the most
_PATIENCE = 0.25  # seconds on a case, after which it gets no more than the fewest


@dataclass(frozen=True)
class Options:
    device: torch.device
    quick: bool = False
    check_only: bool = False


@contextlib.contextmanager
def _noting_failure(entry: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except CheckError as error:
        entry |= {"status": "wrong", "message": str(error)}
    except Exception as error:
        frame, text = traceback.extract_tb(error.__traceback__)[-1], " ".join(str(error).split())[:300]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        entry |= {"status": "error", "message": f"{type(error).__name__} at {where}: {text}"}


def _numbers(figures: dict[str, Any]) -> dict[str, float]:
    numbers = {name: float(value) for name, value in figures.items()}
    if not all(map(math.isfinite, numbers.values())):
        raise ValueError(f"figures must be finite, got {numbers}")
    return numbers


class Runner:
    """Runs suites, and gathers their results in `report`."""

    def __init__(self, options: Options) -> None:
        self.options, self.device = options, options.device
        self.report: Report = {
            "format_version": FORMAT_VERSION,
            "device": machine.describe(self.device),
            "versions": machine.versions(),
            "quick": options.quick,
            "ceilings": None if options.check_only else machine.ceilings(self.device, options.quick),
            "absent": [],
            "results": [],
        }

    def run(self, suite: Suite) -> Iterator[Result]:
        """Yields each result once it is in the report."""
        if not all(map(self._installed, suite.needs)):
            return
        for result in self._results(suite):
            self.report["results"].append(result)
            yield result
        gc.collect()

    def _results(self, suite: Suite) -> Iterator[Result]:
        itself = {"suite": suite.name, "name": "the suite itself", "params": {}, "status": "ok", "others": {}}
        with _noting_failure(itself):
            self._require_device()
            for case in importlib.import_module(suite.module).cases(self.device, self.options.quick):
                result = itself | {"name": case["name"], "params": dict(case.get("params", {})), "others": {}}
                with _noting_failure(result):
                    torch.manual_seed(0)
                    self._run_case(completed(case), result)
                del case  # before the next one allocates
                yield result
                self._require_device()
        if itself["status"] != "ok":
            yield itself

    def _require_device(self) -> None:
        try:
            synchronize(self.device)
        except RuntimeError as error:
            raise RuntimeError("an earlier fault left the GPU unusable here; run the rest in a new process") from error

    def _installed(self, name: str) -> bool:
        found = importlib.util.find_spec(name) is not None
        if not found and name not in self.report["absent"]:
            self.report["absent"].append(name)
        return found

    def _peer(self, name: str) -> ModuleType:
        module = importlib.import_module(name)
        if name not in self.report["versions"]:
            self.report["versions"][name] = getattr(module, "__version__", None) or machine.version_of(name)
        return module

    def _verified(self, given: Any, case: Case, **more: Any) -> Contender:
        contender = contender_of(given, case) | more
        verify(contender)
        synchronize(self.device)  # so that a fault is blamed on its cause
        return contender

    def _run_case(self, case: Case, result: Result) -> None:
        field = [(self._verified(case["ours"], case, check=case["check"]), result)]
        for kind in ("baseline", "peer"):
            for label, given in case.get(f"{kind}s", {}).items():
                name = re.split(r"\W", label)[0]
                if kind == "baseline" or self._installed(name):
                    entry = result["others"][label] = {"kind": kind, "status": "ok"}
                    with _noting_failure(entry):
                        field.append(
                            (self._verified(given(self._peer(name)) if kind == "peer" else given, case), entry)
                        )
        if self.options.check_only:
            return
        count, unit = case.get("items", (None, None))
        eager = bool(case.get("eager")) or self.device.type != "cuda"
        result["timing"] = "own" if "measure" in field[0][0] else "clock" if eager else "graph"
        result |= {"unit": unit} if unit else {}
        for (contender, entry), times in zip(field, self._take_turns(field, eager), strict=True):
            if entry["status"] == "ok":
                with _noting_failure(entry):
                    work = {"bytes": contender["bytes"], "flops": case.get("flops"), "items": count}
                    entry |= self._measured(contender, times, work)
                    if entry is not result and "seconds" in result:
                        entry["speedup"] = entry["seconds"] / result["seconds"]

    def _take_turns(self, field: list[tuple[Contender, Result]], eager: bool) -> list[list[float]]:
        """Each one's samples. They alternate, so that a change of load or clock rate falls on all."""
        samplers: dict[int, Sampler] = {}
        times: list[list[float]] = [[] for _ in field]
        for i, (contender, entry) in enumerate(field):
            if "measure" not in contender:
                with _noting_failure(entry):
                    samplers[i] = sampler(contender, self.device, eager)
        start = time.perf_counter()
        for turn in range(1 if self.options.quick else _TURNS[eager]):
            if turn >= _TURNS[0] and time.perf_counter() - start > _PATIENCE:
                break
            for i, sample in samplers.items():
                if field[i][1]["status"] == "ok":
                    with _noting_failure(field[i][1]):
                        times[i] += sample()
        return times

    def _measured(self, contender: Contender, times: list[float], work: dict[str, Any]) -> dict[str, Any]:
        figures = contender["measure"]() if "measure" in contender else {"seconds": statistics.median(times)}
        figures = _numbers(figures | contender.get("figures", dict)())
        return rates(figures.pop("seconds"), work, self.report["ceilings"]) | {"figures": figures}

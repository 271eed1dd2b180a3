"""Imports one module as soon as another has been, to register with transformers and PEFT without importing them."""

import importlib
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder(MetaPathFinder):
    def __init__(self, first: str, second: str) -> None:
        self.first, self.second, self.busy = first, second, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.first or self.busy:
            return None
        self.busy = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self.first:  # a loader may serve other modules too
                    importlib.import_module(self.second)

            spec.loader.exec_module = execute_both
        return spec


def follow(name: str, with_module: str) -> None:
    if sys.modules.get(name) is not None:
        importlib.import_module(with_module)
    else:
        sys.meta_path.insert(0, _Finder(name, with_module))

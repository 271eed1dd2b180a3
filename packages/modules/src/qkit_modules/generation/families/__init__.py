"""The architectures whose blocks are fused. Each is in a module of this package, and is found by being there."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)

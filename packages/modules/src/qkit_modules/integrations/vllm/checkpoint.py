"""A checkpoint as the tensors of its dense source, which is what an engine's own models know how to read."""

import collections
import copy
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._runtime.warning import warn_slow
from ...checkpoints.loading import open_dense, open_model
from ...checkpoints.names import SourceNames, source_keys
from ...formats import QuantizedWeight
from ...hf.folder import has_adapter, read_config, weight_files
from ...hf.swap import packed_parts
from ...hf.tensor_files import TensorFiles
from ...layers import Experts, attribute


class Undecoded(Tensor):
    """Stands for a dense matrix. A layer that knows it takes `read()`, and any operation on it decodes it first.

    So a model that transposes or permutes a weight as it loads, or has a layer that cannot be packed, is still right.
    """

    read: Callable[[], QuantizedWeight]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, name: str, like: Tensor, read: Callable[[], QuantizedWeight]) -> "Undecoded":
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=torch.device("cpu"))
        vars(self).update(kind=re.sub(r"\.\d+\.", ".*.", name), read=read)
        return self

    @functools.cached_property
    def decoded(self) -> Tensor:
        warn_slow(f"vLLM's model cannot keep {vars(self)['kind']} packed, so it is decoded as it loads")
        weight = self.read()
        return weight.format.dequantize(weight.tensors).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda each: each.decoded, (args, kwargs or {}))
        return func(*args, **kwargs)


def block_of(name: str) -> str | None:
    """The number in a module's name, on which an engine's model and transformers' agree, whatever else they rename."""
    return next((part for part in name.split(".") if part.isdecimal()), None)


class Checkpoint:
    """Opening it refuses what `load` refuses, such as a missing or misshapen tensor."""

    def __init__(self, folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> None:
        if has_adapter(folder):
            raise ValueError(
                f"{folder} holds an adapter, which is part of the model but which vLLM would leave out: merge it with "
                "`qkit quantize --adapter`, or move it to a folder of its own"
            )
        config, files = read_config(folder, trust_remote_code), TensorFiles(weight_files(folder))
        self.packed = open_model(folder, copy.deepcopy(config), dtype, trust_remote_code, files)
        self.dense = open_dense(folder, config, dtype, trust_remote_code, files, dtype)
        self.keys = source_keys(folder, config, self.dense)
        found = [name for name, module in self.packed.model.named_modules() if isinstance(module, Experts)]
        counts = collections.Counter(map(block_of, found))
        plain = [name for name in found if not any(self.packed.model.get_submodule(name).children())]
        self.experts = {block_of(name): name for name in plain if counts[block_of(name)] == 1}

    def _weight(self, owner: str, part: str = "") -> QuantizedWeight:
        format = self.packed.model.get_submodule(owner).parts[part].format
        return QuantizedWeight(format, self.packed.part(owner, part), torch.nan)

    def read_experts(self, block: str | None) -> tuple[Experts, list[QuantizedWeight], list[Tensor | None]]:
        """The module with no weights, its stacks, and their biases."""
        module = self.packed.model.get_submodule(owner := self.experts[block])
        names = [f"{owner}.{attribute(part, 'bias')}" for part in module.parts]
        biases = dict(self.packed.read(self.packed.sources.keys() & names, torch.device("cpu")))
        return module, [self._weight(owner, part) for part in module.parts], [biases.get(name) for name in names]

    def tensors(self, with_experts: bool) -> Iterator[tuple[str, Tensor]]:
        """Tables come first, since the dense ones that the engine has made are freed when they arrive."""
        state, model = self.dense.stored.shapes, self.dense.model
        experts = () if with_experts else tuple(f"{owner}." for owner in self.experts.values())
        names = SourceNames(self.dense, self.keys, {name for name in state if name.startswith(experts)})
        layers = {
            name: model.get_submodule(name) for name, (_, part) in packed_parts(self.packed.model).items() if not part
        }
        plain = {f"{name}.weight" for name, module in layers.items() if isinstance(module, nn.Linear | nn.Embedding)}
        ends = tuple(f"{name}." for name, module in layers.items() if not block_of(name))
        for group in sorted(names.groups, key=lambda group: not group.names[0].startswith(ends)):
            if group.converter is None and (name := self.dense.sources[group.names[0]]) in plain:
                read = functools.partial(self._weight, name.removesuffix(".weight"))
                yield group.keys[0], Undecoded(name, state[name], read)
            else:
                yield from names.read(group).items()

"""Makes PEFT's ordinary calls work on packed layers. It is imported as soon as PEFT has been.

On a model with no packed layer, each patch only calls the original.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import peft
import torch
from torch import nn

from ... import _compat
from ...distributed.split import SplitModule
from ...layers import Experts, PackedModule, QuantizedEmbedding, QuantizedLinear
from ...layers.packed import uncounted_weights

_RECENT = tuple(map(int, peft.__version__.split(".")[:2])) >= _compat.OLDEST_PEFT


def _packed_layers(model: nn.Module) -> dict[str, Any]:
    """The packed modules, or the adapter layers that have taken their places."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, PackedModule) or hasattr(module, "dense_dtype")
        if name and "base_layer" not in name.split(".")
    }


def _stand_in(module: Any) -> nn.Module:
    module = module.get_base_layer() if hasattr(module, "parameter_name") else module
    if hasattr(module, "in_features"):
        return nn.Linear(module.in_features, module.out_features, device="meta")
    if isinstance(module, QuantizedEmbedding):
        return nn.Embedding(*module.format.shape, device="meta")
    return nn.ParameterDict({part: torch.empty(0, device="meta") for part in module.parts})


@contextlib.contextmanager
def _looking_dense(model: nn.Module) -> Iterator[None]:
    """PEFT resolves targets by the classes of modules and the names of parameters."""
    layers = _packed_layers(model)
    try:
        for name, module in layers.items():
            model.set_submodule(name, _stand_in(module))
        yield
    finally:
        for name, module in layers.items():
            model.set_submodule(name, module)


def _takes_lora(module: Any) -> bool:
    """Experts that are spread over processes have only their own share."""
    return isinstance(module, Experts) and not isinstance(module, SplitModule)


@contextlib.contextmanager
def _stacks_as_parameters(model: nn.Module) -> Iterator[None]:
    """PEFT looks for `target_parameters` among the parameters, and packed stacks are buffers."""
    holders: list[Any] = list(filter(_takes_lora, model.modules()))
    stacks = [(module, part) for module in holders for part in module.parts]
    try:
        for module, part in stacks:
            module._parameters[part] = nn.Parameter(module._buffers[part], requires_grad=False)
        yield
    finally:
        for module, part in stacks:
            module._parameters.pop(part, None)


def _decode_trained_ends(model: Any, config: Any, is_target: Callable[[str], bool]) -> None:
    """PEFT copies or reads the weights of the embeddings and the head that it trains, but for LoRA on the head."""
    if not hasattr(model, "get_output_embeddings"):
        return
    from ..transformers.api import decode_ends

    saved, tokens = getattr(config, "modules_to_save", None) or (), getattr(config, "trainable_token_indices", None)
    saved = [*saved, *(tokens if isinstance(tokens, dict) else ())]
    reads_input, wanted = config.is_prompt_learning or isinstance(tokens, list), []
    for name, module in _packed_layers(model).items():
        if isinstance(module, QuantizedEmbedding):
            is_read = is_target(name) or (reads_input and module is model.get_input_embeddings())
            wanted += [module] if is_read or any(map(name.endswith, saved)) else []
        elif module is model.get_output_embeddings() and any(map(name.endswith, saved)):
            wanted.append(module)
    decode_ends(model, wanted)


def _check_targets(tuner: Any, config: Any, is_target: Callable[[str], bool], layers: Mapping[str, Any]) -> None:
    """PEFT would pass over most of these, and train or load less than it was asked to."""
    from ...hf.experts import parameter_name
    from .lora import check_settings

    for name, module in layers.items():
        for target in getattr(config, "modules_to_save", None) or ():
            if f".{target}." in f".{name}.":
                raise ValueError(f"modules_to_save must name dense modules, got {target!r}, but {name} is quantized")
        for target in getattr(config, "target_parameters", None) or ():
            base = module.get_base_layer() if hasattr(module, "parameter_name") else module
            stacks = [parameter_name(part) for part in getattr(base, "parts", ()) if part]
            for part in (*base._parameters, *([] if _takes_lora(base) else stacks or ["weight"])):
                if f".{name}.{part}".endswith(f".{target}"):
                    raise ValueError(
                        f"target_parameters must not reach {name}.{part}, which is packed and is no stack of experts "
                        "on the grouped kernels: name linear layers in target_modules"
                    )
        if is_target(name):
            if not hasattr(module, "in_features") or hasattr(module, "parameter_name"):
                raise ValueError(f"target_modules must name linear layers, but {name} holds quantized experts")
            if isinstance(module, PackedModule) and not isinstance(module, QuantizedLinear):
                raise ValueError(f"target_modules must name whole layers, but {name} is a {type(module).__name__}")
            if not isinstance(tuner, peft.LoraModel) or config.peft_type != peft.PeftType.LORA:
                kinds = f"{type(config).__name__} in a {type(tuner).__name__}"
                raise ValueError(f"{name} is quantized, so it takes only a LoraConfig in a LoraModel, got {kinds}")
            check_settings(config)


@_compat.patches(_compat.PEFT_INJECT)
def _inject(inject: Any, tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    if not (layers := _packed_layers(model)):
        return inject(tuner, model, adapter_name, *args, **kwargs)
    if not _RECENT:
        raise ImportError(
            f"peft must be 0.{_compat.OLDEST_PEFT[1]} or later for a quantized model, got {peft.__version__}"
        )
    from .experts import ParamWrapper
    from .lora import LoraLinear

    config = tuner.peft_config[adapter_name]
    with _looking_dense(model):
        _compat.part(_compat.PEFT_ALL_LINEAR)(config, model)
    resolved, is_target = _compat.resolved_peft_config(tuner, config, model)
    _decode_trained_ends(model, resolved, is_target)
    _check_targets(tuner, resolved, is_target, layers := _packed_layers(model))

    packed = {id(tensor) for module in layers.values() for tensor in module.parameters()}
    dtypes = (p.dtype for p in model.parameters() if p.is_floating_point() and id(p) not in packed)
    dtype, kinds = next(dtypes, torch.get_default_dtype()), {QuantizedLinear: LoraLinear, Experts: ParamWrapper}
    ours = {kind: functools.partial(layer, dtype=dtype) for kind, layer in kinds.items()}
    with _compat.custom_peft_layers(config, ours), _stacks_as_parameters(model):
        result = inject(tuner, model, adapter_name, *args, **kwargs)
    if any(isinstance(module, Experts) for module in model.modules()):
        config.target_modules = resolved.target_modules  # PEFT shortens the names, until they reach the experts too
    return result


def _count(count: Any, model: Any) -> tuple[int, int]:
    trainable, total = count(model)
    return trainable, total + uncounted_weights(model)


if _RECENT:
    for _path in _compat.PEFT_COUNTS:
        _compat.patches(_path)(_count)

    @_compat.patches(_compat.PEFT_CONVERT)
    def _convert(convert: Any, peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """It takes any `up_proj` that is no nn.Linear for a part of the experts."""
        with _looking_dense(model):
            return convert(peft_config, model, *args, **kwargs)

    @_compat.patches(_compat.PEFT_ADD_ADAPTER)
    def _add(add: Any, wrapper: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> Any:
        if peft_config.is_prompt_learning and _packed_layers(wrapper.base_model):  # these inject nothing
            _decode_trained_ends(wrapper.base_model, peft_config, lambda _: False)
        return add(wrapper, adapter_name, peft_config, *args, **kwargs)

    @_compat.patches(_compat.PEFT_UNLOAD)
    def _unload(unload: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        was_packed = bool(_packed_layers(tuner.model))
        model = unload(tuner, *args, **kwargs)
        if was_packed:
            from ..transformers.api import settle

            settle(model)
        return model

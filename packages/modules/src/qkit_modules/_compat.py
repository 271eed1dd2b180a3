"""The private parts of transformers, PEFT and torch that this package leans on or patches.

A library is imported only when one of its parts is asked for. Protected methods that a subclass of a module overrides,
such as `_apply`, stay with that subclass.
"""

import contextlib
import copy
import functools
import pkgutil
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

TESTED = {"transformers": "5.17 to 5.27", "peft": "0.22", "torch": "2.11 to 2.16"}
OLDEST_PEFT = 0, 22


@contextlib.contextmanager
def _leaning_on(library: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        found = f"{library} {version(library)} lacks ({error})"
        raise ImportError(f"qkit needs a part that {found}: it was tested on {library} {TESTED[library]}") from error


def part(path: str) -> Any:
    """The object at a path such as "package.module:name"."""
    with _leaning_on(path.partition(".")[0]):
        return pkgutil.resolve_name(path)


def patches(path: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces the function at `path` by the decorated one, which gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        owner, _, name = path.rpartition("." if "." in path.partition(":")[2] else ":")
        original = part(path)
        setattr(
            part(owner), name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        )

    return replace


# PEFT has no registry of layers that outlives one config.
PEFT_INJECT = "peft.tuners.tuners_utils:BaseTuner.inject_adapter"
PEFT_UNLOAD = "peft.tuners.tuners_utils:BaseTuner._unload_and_optionally_merge"
PEFT_CONVERT = "peft.utils.transformers_weight_conversion:convert_peft_config_for_transformers"
PEFT_ALL_LINEAR = "peft.tuners.tuners_utils:_maybe_include_all_linear_layers"
WITHOUT_FUNCTION_MODES = "torch._C:DisableTorchFunction"


@_leaning_on("peft")
def resolved_peft_config(tuner: Any, config: Any, model: Any) -> tuple[Any, Callable[[str], bool]]:
    """A copy with the defaults that PEFT would fill in, and whether it then targets a module of a given name."""
    part(PEFT_CONVERT)(resolved := copy.deepcopy(config), model, None)
    resolved = tuner._prepare_adapter_config(resolved, tuner.get_model_config(model))
    return resolved, functools.partial(tuner._check_target_module_exists, resolved)


@contextlib.contextmanager
def custom_peft_layer(config: Any, kind: type, make: Callable[..., Any]) -> Iterator[None]:
    before = getattr(config, "_custom_modules", None)
    config._custom_modules = dict(before or {})
    config._custom_modules.setdefault(kind, make)
    try:
        yield
    finally:
        config._custom_modules = before


@_leaning_on("transformers")
def float32_patterns(model: Any, dtype: Any) -> list[str]:
    """Regular expressions for the tensors that `from_pretrained` keeps in float32 when it loads in `dtype`."""
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]


@_leaning_on("transformers")
def brings_its_code(model: Any) -> bool:
    return model._auto_class is not None


@_leaning_on("transformers")
def runs_in_a_graph(model: Any) -> bool:
    return getattr(model, "_can_compile_fullgraph", False) and model.config._attn_implementation in ("sdpa", "eager")


@_leaning_on("transformers")
def pad_token(generation_config: Any) -> Any:
    return generation_config._pad_token_tensor


def forget_hub_kernels(config: Any) -> None:
    """A config may name a kernel on the Hub, which transformers would fetch and run."""
    config._attn_implementation = config._experts_implementation = None


# The first keeps `save_pretrained` from giving tensors their old names back. The second makes PEFT's
# `prepare_model_for_kbit_training` turn checkpointing on, without its cast to float32, which is slow here.
QUANTIZED_MARKS: dict[str, Any] = {"_weight_conversions": [], "hqq_quantized": True}

"""The private parts of transformers, PEFT, accelerate and torch that this package leans on or patches.

A library is imported only when one of its parts is asked for. Protected methods that a subclass of a module overrides,
such as `_apply`, stay with that subclass.
"""

import contextlib
import copy
import functools
import pkgutil
import re
import types
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from typing import Any

TESTED = {
    "transformers": "5.17 to 5.27",
    "peft": "0.22",
    "accelerate": "1.15 and 1.16",
    "torch": "2.11 to 2.16",
    "trl": "1.20",
}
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
    with _leaning_on(re.split("[.:]", path)[0]):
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
# These count parameters, and packed weights are buffers.
PEFT_COUNTS = [f"peft:{kind}.get_nb_trainable_parameters" for kind in ("PeftModel", "PeftMixedModel")]
TRANSFORMERS_COUNT = "transformers.modeling_utils:ModuleUtilsMixin.num_parameters"
# These need dense embeddings, or a dense head.
RESIZE = "transformers.modeling_utils:PreTrainedModel.resize_token_embeddings"
PEFT_ADD_ADAPTER = "peft:PeftModel.add_adapter"
TRL_FUSED_HEAD = "trl.trainer.utils:add_fused_lm_head"
# These take buffers for small things, which they keep on the GPU or send at every step.
ACCELERATE_HOOK = "accelerate.hooks:AlignDevicesHook.init_hook"
DDP_START = "torch.nn.parallel:DistributedDataParallel.__init__"
DATA_PARALLEL_COPY = "torch.nn:DataParallel.replicate"
OFFLOADED = "transformers.integrations.accelerate:load_offloaded_parameter"
# Hooks that training leaves behind, by name. They change no value.
HARMLESS_HOOKS = "make_inputs_require_grads", "make_inputs_require_grad", "output_capturing_hook"
WITHOUT_FUNCTION_MODES = "torch._C:DisableTorchFunction"


@_leaning_on("peft")
def resolved_peft_config(tuner: Any, config: Any, model: Any) -> tuple[Any, Callable[[str], bool]]:
    """A copy with the defaults that PEFT would fill in, and whether it then targets a module of a given name."""
    part(PEFT_CONVERT)(resolved := copy.deepcopy(config), model, None)
    resolved = tuner._prepare_adapter_config(resolved, tuner.get_model_config(model))
    return resolved, functools.partial(tuner._check_target_module_exists, resolved)


@contextlib.contextmanager
def custom_peft_layers(config: Any, layers: dict[Any, Any]) -> Iterator[None]:
    before = getattr(config, "_custom_modules", None)
    config._custom_modules = (before or {}) | layers | (before or {})  # the user's come first, and stay
    try:
        yield
    finally:
        config._custom_modules = before


@_leaning_on("transformers")
def float32_patterns(model: Any, dtype: Any) -> list[str]:
    """Regular expressions for the tensors that `from_pretrained` keeps in float32 when it loads in `dtype`."""
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]


@_leaning_on("transformers")
def spare_tensors(model: Any) -> Iterable[str]:
    """Regular expressions for stored tensors that this class is known to do without, such as a vision tower's."""
    return model._keys_to_ignore_on_load_unexpected or ()


@_leaning_on("transformers")
def from_config(kind: Any, config: Any, dtype: Any) -> Any:
    return kind._from_config(config, dtype=dtype)


@_leaning_on("transformers")
def reverted(model: Any, rules: list[Any] | None, tensors: dict[str, Any]) -> dict[str, Any]:
    """As `save_pretrained` would store them, for a model that was loaded by these rules, or by its usual ones."""
    (view := copy.copy(model))._weight_conversions = rules
    return dict(part("transformers.core_model_loading:revert_weight_conversion")(view, tensors))


@_leaning_on("transformers")
def expect_spare_tensors(model: Any, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = {*spare_tensors(model), *patterns}


def with_plain_settings(config: Any) -> Any:
    """A copy whose `quantization_config` is a dict, as it is until transformers has chosen a quantizer."""
    (config := copy.deepcopy(config)).quantization_config = config.to_dict()["quantization_config"]
    return config


@_leaning_on("transformers")
def brings_its_code(model: Any) -> bool:
    return model._auto_class is not None


@_leaning_on("transformers")
def runs_in_a_graph(model: Any) -> bool:
    return getattr(model, "_can_compile_fullgraph", False) and model.config._attn_implementation in ("sdpa", "eager")


@_leaning_on("transformers")
def pad_token(generation_config: Any) -> Any:
    return generation_config._pad_token_tensor


@_leaning_on("accelerate")
def copy_device_hook(old: Any, new: Any) -> None:
    """Has a module run where the one that it replaces did."""
    if hook := getattr(old, "_hf_hook", None):
        options = {key: getattr(hook, key) for key in ("execution_device", "offload", "io_same_device", "skip_keys")}
        part("accelerate.hooks:add_hook_to_module")(new, part("accelerate.hooks:AlignDevicesHook")(**options))


def copy_forward_hooks(old: Any, new: Any) -> None:
    """The very tables, so that the hooks' handles can still remove them."""
    vars(new).update({key: value for key, value in vars(old).items() if key.startswith("_forward_")})


@contextlib.contextmanager
def hidden_from_ddp(module: Any, names: Iterable[str]) -> Iterator[list[str]]:
    """While `DistributedDataParallel` is built. Yields the names that it would not have ignored anyway."""
    key, attributes = "_ddp_params_and_buffers_to_ignore", vars(module)
    before, ignored = attributes.get(key), set(getattr(module, key, ()))
    added = [name for name in names if name not in ignored]
    attributes[key] = [*ignored, *added]
    try:
        yield added
    finally:
        del attributes[key]
        attributes.update({} if before is None else {key: before})


def forget_hub_kernels(config: Any) -> None:
    """A config may name a kernel on the Hub, which transformers would fetch and run."""
    config._attn_implementation = config._experts_implementation = None


# The first keeps `save_pretrained` from giving tensors their old names back. The second makes PEFT's
# `prepare_model_for_kbit_training` turn checkpointing on, without its cast to float32, which is slow here.
QUANTIZED_MARKS: dict[str, Any] = {"_weight_conversions": [], "hqq_quantized": True}


def response_template(tokenizer: Any, config: Any) -> dict[str, Any] | None:
    """How to parse a model's replies: the tokenizer's own template, or the one that transformers' server assumes."""
    # 5.17 takes a model, and 5.27 a config.
    either: Any = types.SimpleNamespace(model_type=config.model_type, config=config)
    return part("transformers.cli.serving.utils:get_response_template")(tokenizer, either)


@contextlib.contextmanager
def own_configs() -> Iterator[None]:
    """Meanwhile transformers has its own config classes, where another library has registered others in their place."""
    auto = part("transformers.models.auto.configuration_auto")
    added = auto.CONFIG_MAPPING._extra_content
    hidden = {kind: added.pop(kind) for kind in added.keys() & auto.CONFIG_MAPPING_NAMES.keys()}
    try:
        yield
    finally:
        added.update(hidden)

"""Settings for single parameters, in the way that code written for bitsandbytes gives them."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .._runtime.checks import check_choice

KEYS = (
    *("lr", "betas", "eps", "weight_decay", "alpha", "t_alpha", "t_beta3"),
    *("optim_bits", "min_8bit_size", "max_unorm", "skip_zeros", "stochastic_rounding"),
)


def _checked(config: Mapping[str, Any]) -> dict[str, Any]:
    for key in config:
        check_choice("an overridden setting", key, KEYS)
    return dict(config)


class GlobalOptimManager:
    """Overrides that every optimizer here applies over its groups. It keeps no parameter or module alive.

    Parameter groups take the same settings, are saved with the optimizer, and are the better choice in new code.
    """

    _instance: ClassVar["GlobalOptimManager | None"] = None

    def __init__(self) -> None:
        raise RuntimeError("there is one GlobalOptimManager: call GlobalOptimManager.get_instance()")

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        if cls._instance is None:
            cls._instance = cls.__new__(cls)
            cls._instance.initialize()
        return cls._instance

    def initialize(self) -> None:
        """Forgets every override."""
        self._by_tensor = WeakTensorKeyDictionary()
        self._by_module: weakref.WeakKeyDictionary[nn.Module, dict[str, dict[str, Any]]] = weakref.WeakKeyDictionary()

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Has nothing to do: an override follows its parameter to another device without being registered."""

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Sets `key` to `value`, and all of `key_value_dict`, for these parameters."""
        config = _checked({**(key_value_dict or {}), **({} if key is None else {key: value})})
        for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
            self._by_tensor[parameter] = self._by_tensor.get(parameter, {}) | config

    def register_module_override(self, module: nn.Module, param_name: str, config: Mapping[str, Any]) -> None:
        """The same for whichever parameter the module has under that name at each step."""
        if not isinstance(getattr(module, param_name, None), Tensor):
            raise ValueError(f"param_name must name a parameter of the {type(module).__name__}, got {param_name!r}")
        config = _checked(config)
        self._by_module.setdefault(module, {}).setdefault(param_name, {}).update(config)

    def _by_id(self) -> dict[int, dict[str, Any]]:
        found = {id(tensor): config for tensor, config in self._by_tensor.items()}
        for module, configs in self._by_module.items():
            for name, config in configs.items():
                key = id(getattr(module, name, None))
                found[key] = config | found.get(key, {})
        return found

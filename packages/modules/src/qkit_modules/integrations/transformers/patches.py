"""Makes `num_parameters` count packed weights, as it does bitsandbytes'. It is imported after transformers' models."""

from typing import Any

from ... import _compat
from ...layers.packed import uncounted_weights


@_compat.patches(_compat.TRANSFORMERS_COUNT)
def _count(count: Any, model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    return count(model, only_trainable, *args, **kwargs) + (0 if only_trainable else uncounted_weights(model))

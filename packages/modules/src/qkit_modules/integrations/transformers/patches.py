"""Makes two methods of every model work with packed weights. It is imported after transformers' models."""

from typing import Any

from ... import _compat
from ...layers import PackedModule, QuantizedEmbedding
from ...layers.packed import uncounted_weights


@_compat.patches(_compat.TRANSFORMERS_COUNT)
def _count(count: Any, model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    """`num_parameters` counts them, as it does bitsandbytes'."""
    return count(model, only_trainable, *args, **kwargs) + (0 if only_trainable else uncounted_weights(model))


@_compat.patches(_compat.RESIZE)
def _resize(
    resize: Any,
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """New rows must train, so a vocabulary that changes becomes dense."""
    if not any(isinstance(module, PackedModule) for module in model.modules()):
        return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
    from .api import decode_ends

    table = model.get_input_embeddings()
    if new_num_tokens in (None, len(table.weight)) and pad_to_multiple_of is None:
        return table
    tables = [module for module in model.modules() if isinstance(module, QuantizedEmbedding)]
    decode_ends(model, [*tables, model.get_output_embeddings()])
    return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)

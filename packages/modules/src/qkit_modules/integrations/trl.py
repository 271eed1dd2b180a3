"""TRL's trainers multiply by the head's weight themselves, so they get a dense head. It is imported after TRL."""

import contextlib
import sys
from typing import Any

from .. import _compat


def _add_fused_head(add: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    from .transformers.api import decode_ends

    decode_ends(model, [model.get_output_embeddings()])
    return add(model, *args, **kwargs)


with contextlib.suppress(ImportError):  # other versions of TRL have no such function
    _original, _function = _compat.part(_compat.TRL_FUSED_HEAD), _compat.TRL_FUSED_HEAD.rpartition(":")[2]
    # A trainer that was imported before qkit has its own name for it.
    for _name, _module in list(sys.modules.items()):
        if _name.startswith("trl.") and vars(_module).get(_function) is _original:
            _compat.patches(f"{_name}:{_function}")(_add_fused_head)

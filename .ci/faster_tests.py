"""A pytest plugin for the `cpu` sessions. It spares Python and Triton's interpreter work that changes no result.

The `release` sessions run the same tests without it.
"""

import dataclasses
import functools
import gc
import importlib.util
import os
from typing import Any

# The collector would otherwise walk torch's million objects many times over, while they are imported and after.
gc.set_threshold(50_000)


def pytest_collection_finish() -> None:
    gc.freeze()
    # By now a conftest has set the variable, which Triton reads when it is imported.
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        _remember_in_the_interpreter()
        _skip_overflow_checks()
        _xor_in_numpy()


def _remember_in_the_interpreter() -> None:
    """It patches all of `triton.language` again at each call of a helper, and builds a table at each dtype lookup."""
    from triton.runtime import interpreter

    patch, launch, numpy_dtype = interpreter._patch_lang, interpreter.GridExecutor.__call__, interpreter._get_np_dtype
    patched: set[str] = set()
    dtypes: dict[str, Any] = {}

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:  # what is patched depends only on the function's globals
            return None
        patched.add(function.__module__)
        return patch(function)

    @functools.wraps(launch)
    def launch_afresh(*arguments: Any, **options: Any) -> Any:
        patched.clear()  # the last launch undid its patches
        return launch(*arguments, **options)

    def remembered_dtype(dtype: Any) -> Any:
        if dtype.name not in dtypes:
            dtypes[dtype.name] = numpy_dtype(dtype)
        return dtypes[dtype.name]

    interpreter._patch_lang, interpreter._get_np_dtype = patch_once, remembered_dtype
    interpreter.GridExecutor.__call__ = launch_afresh


def _skip_overflow_checks() -> None:
    """It works out whether each integer operation overflows, and then, outside debug mode, drops the answer."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _xor_in_numpy() -> None:
    """`tl.sort` is made of `tl.xor_sum`, which it would take one element at a time."""
    import numpy as np
    from triton.language.standard import _xor_combine
    from triton.runtime.interpreter import ReduceOps

    one_by_one = ReduceOps.generic_reduce

    def reduce(self: Any, tensors: Any) -> Any:
        if self.combine_fn is not _xor_combine:
            return one_by_one(self, tensors)
        (x,) = tensors
        return self.to_tensor(np.bitwise_xor.reduce(x.handle.data, self.axis, keepdims=self.keep_dims), x.dtype)

    ReduceOps.generic_reduce = reduce

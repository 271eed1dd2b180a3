"""The plugin with which vLLM opens qkit's and EXL3's checkpoints. Only `methods` imports vLLM."""

import importlib
import logging


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    try:
        importlib.import_module(".methods", __name__)
    except ImportError as error:  # which must not keep another version of vLLM from serving other models
        logging.getLogger(__name__).warning("this vLLM cannot open qkit's checkpoints, as 0.36 does: %s", error)

"""The plugin with which vLLM opens qkit's and EXL3's checkpoints. Only `methods` imports vLLM."""


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    from . import methods  # noqa: F401 (it registers them)

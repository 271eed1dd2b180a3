"""Llama, and the architectures whose layers say all that differs from it."""

from .base import Family


class Llama(Family):
    architectures = (
        *("llama", "qwen2", "qwen3", "qwen3_moe", "gpt_oss", "smollm3"),
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
    )

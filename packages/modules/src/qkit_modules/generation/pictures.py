"""Prompts with pictures, through a model's processor."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from ..hf.folder import first_line


def read_picture(source: Any, formats: tuple[str, ...] | None = None, most_pixels: float = math.inf) -> Any:
    """From a path or an open file: upright, and in RGB on white."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ValueError("pictures need Pillow, which the extra qkit-modules[vision] installs") from error
    try:
        with Image.open(source, formats=formats) as file:
            if file.width * file.height > most_pixels:
                raise ValueError(f"it has {file.width} by {file.height} pixels, and there is room for {most_pixels}")
            upright = ImageOps.exif_transpose(file).convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(first_line(error)) from error
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def read_pictures(paths: Sequence[Path]) -> list[Any]:
    pictures = []
    for path in paths:
        try:
            pictures.append(read_picture(path.expanduser()))
        except ValueError as error:
            raise ValueError(f"image {str(path)!r} must be a picture that Pillow can read: {error}") from error
    return pictures


def has_tower(config: Any) -> bool:
    return config.get_text_config(decoder=True) is not config or hasattr(config, "vision_config")


def read_processor(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    if not has_tower(config):
        raise ValueError(f"--image needs a model with a vision tower, but {folder} is of type {config.model_type!r}")
    try:
        processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # it raises whatever its parts do, such as ImportError for torchvision
        raise ValueError(f"cannot read the processor in {folder}: {' '.join(str(error).split())}") from error
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"pictures need a processor, and {folder} has no files of one")
    return processor


def pictured_prompt(processor: Any, prompt: str, pictures: Sequence[Any], chat: bool) -> Any:
    """What `generate` takes. The pictures come before the text, unless a raw prompt marks their places."""
    if chat and processor.chat_template:
        content = [*({"type": "image", "image": each} for each in pictures), {"type": "text", "text": prompt}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template([{"role": "user", "content": content}], **options)
    mark = str(getattr(processor, "boi_token", None) or getattr(processor, "image_token", ""))
    return processor(
        text=prompt if mark in prompt else mark * len(pictures) + prompt, images=pictures, return_tensors="pt"
    )

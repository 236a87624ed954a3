"""Pillow images as arrays, without importing Pillow."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GREY_MODES = ("1", "L", "LA", "La")


def is_pillow(image: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(image, module.Image)


def pixels(image: Any) -> NDArray[Any]:
    """What a viewer would show on a white page: HW for a grey image, else RGB as HWC."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)
    if image.mode == "1":
        return np.asarray(image.convert("L")) > 0
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if not image.has_transparency_data:
        return np.asarray(image.convert(mode))
    layers = np.asarray(image.convert(mode + "A"), np.float32)
    colour, opacity = layers[..., :-1], layers[..., -1:] / 255
    shown: NDArray[np.uint8] = np.rint(255 + (colour - 255) * opacity).astype(np.uint8)
    return shown[..., 0] if mode == "L" else shown

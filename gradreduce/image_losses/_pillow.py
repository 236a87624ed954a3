"""Pillow images as a viewer would show them. Pillow is imported only once the caller has one."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GREY_MODES = ("1", "L", "LA", "La")
_WHITE = {"bool": 1, "uint8": 255, "uint16": 65535}
_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 258, 284  # TIFF tags


def is_pillow(image: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(image, module.Image)


def loses_depth(image: Any) -> bool:
    """Whether it is a 16-bit file that Pillow is about to cut to 8. A loaded image cannot tell."""
    tiles = getattr(image, "tile", None) or ()
    layouts = " ".join(str(tile[3]) for tile in tiles)
    # The decoder of a PPM file is given the value of white, rather than a layout with a depth.
    is_deep_ppm = any(tile[0] == "ppm" and tile[3][-1] > 255 for tile in tiles)
    return not _is_deep(image) and (is_deep_ppm or any(f";16{end}" in layouts for end in "BLN"))


def as_shown(image: Any) -> NDArray[Any]:
    """Upright, on a white page: HW for a grey image, else RGB as HWC."""
    from PIL import ImageOps

    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(_PLANAR_CONFIGURATION) == 2 and len(image.getbands()) > 1
    if is_planar and np.max(tags.get(_BITS_PER_SAMPLE, 8)) > 8:
        raise ValueError(
            "Pillow misreads a 16-bit TIFF file that stores its channels one after another, but "
            "tifffile.imread gives an array that psnr and ssim take."
        )
    image = ImageOps.exif_transpose(image)
    if _is_deep(image):
        values = np.array(image)
        if image.has_transparency_data:
            values[values == image.info["transparency"]] = _WHITE["uint16"]
        return values
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        layers = np.asarray(image.convert(mode + "A"), np.float32)
        colour, opacity = layers[..., :-1], layers[..., -1:] / 255
        values = np.rint(255 + (colour - 255) * opacity).astype(np.uint8)
        values = values[..., 0] if mode == "L" else values
    else:
        values = np.asarray(image.convert(mode))
    return values > 0 if image.mode == "1" else values


def as_labels(image: Any) -> NDArray[Any]:
    """Upright, and for a palette the indices rather than their colours."""
    from PIL import ImageOps

    return np.asarray(ImageOps.exif_transpose(image)) if image.mode == "P" else as_shown(image)


def made_alike(first: NDArray[Any], second: NDArray[Any]) -> list[NDArray[Any]]:
    """Two results of `as_shown` at one depth and with the same channels. Neither looks changed."""
    images = [first, second]
    if first.ndim != second.ndim:
        images = [np.dstack([image] * 3) if image.ndim == 2 else image for image in images]
    if all(image.dtype.name in _WHITE for image in images):
        deep = max((image.dtype.name for image in images), key=_WHITE.__getitem__)
        images = [
            image * np.array(_WHITE[deep] // _WHITE[image.dtype.name], deep) for image in images
        ]
    return images


def _is_deep(image: Any) -> bool:
    return bool(image.mode == "F" or image.mode.startswith("I"))

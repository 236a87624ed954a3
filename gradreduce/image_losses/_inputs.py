"""Input rules: which pairs of images are accepted, and how their axes and range are read."""

import dataclasses
import inspect
import sys
import warnings
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from gradreduce.image_losses._conventions import checked

Image: TypeAlias = Any  # A JAX array, a NumPy array or a Pillow image; Pillow is optional.
Pixels: TypeAlias = jax.Array | NDArray[Any]

_MAX_CHANNELS = 4
_GREY_MODES = ("1", "L", "LA", "La")
_NATURAL_MAX = {"uint8": 255.0, "uint16": 65535.0}
# Noise and overshoot stay within this many times max_val; data in other units does not.
_FAR_OUTSIDE = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ImagePair:
    """Two checked images. `max_val` is data, so that a new value does not recompile."""

    img1: Pixels
    img2: Pixels
    max_val: float | jax.Array
    axes: str = dataclasses.field(metadata={"static": True})

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.img1.shape[self.axes.index("H")], self.img1.shape[self.axes.index("W")]

    def planes(self) -> tuple[jax.Array, jax.Array]:
        """Both images as CHW or NCHW, in float32 or wider."""
        wide = jnp.float64 in (self.img1.dtype, self.img2.dtype)

        def arrange(image: Pixels) -> jax.Array:
            values = jnp.asarray(image, jnp.float64 if wide else jnp.float32)
            if "C" not in self.axes:
                return jnp.expand_dims(values, -3)
            return jnp.moveaxis(values, self.axes.index("C"), -3)

        return arrange(self.img1), arrange(self.img2)

    def in_own_layout(self, planes: jax.Array) -> jax.Array:
        """Undoes the rearrangement of `planes`."""
        if "C" not in self.axes:
            return jnp.squeeze(planes, -3)
        return jnp.moveaxis(planes, -3, self.axes.index("C"))


def read_pair(
    img1: Image, img2: Image, max_val: float | None, data_format: str | None
) -> ImagePair:
    """Checks two images against each other and settles their layout and range."""
    max_val, data_format = checked("max_val", max_val), checked("data_format", data_format)
    if _is_pillow(img1) or _is_pillow(img2):
        data_format = "NCHW" if data_format in ("NCHW", "CHW") else "NHWC"
    first, second = _as_array("img1", img1, data_format), _as_array("img2", img2, data_format)
    if first.shape != second.shape:
        raise ValueError(
            f"img1 and img2 must have the same shape, got {first.shape} and {second.shape}. "
            "Images are never broadcast: crop, resize or repeat one of them."
        )
    axes = _axes(first.shape, data_format)
    if any(length == 0 for axis, length in zip(axes, first.shape, strict=True) if axis != "N"):
        raise ValueError(f"Images of shape {first.shape} have no pixels to compare.")
    max_val = _range(first.dtype, second.dtype, max_val)
    _warn_about_range(first, second, max_val)
    return ImagePair(_for_jax(first), _for_jax(second), max_val, axes)


def _as_array(name: str, image: Image, data_format: str | None) -> Pixels:
    array: Pixels
    if isinstance(image, jax.Array):
        array = image
    elif _is_pillow(image):
        array = _as_shown(image)
        if array.ndim == 3 and data_format == "NCHW":
            array = np.moveaxis(array, -1, 0)
    elif isinstance(image, np.ma.MaskedArray) and image.mask.any():
        raise TypeError(f"{name} has masked pixels, which would be scored. Use .filled(value).")
    elif hasattr(image, "__array__"):
        array = np.asarray(image)
    else:
        raise TypeError(
            f"{name} must be a JAX array, a NumPy array or a Pillow image, got "
            f"{type(image).__name__}. Open a file with PIL.Image.open; join a list with np.stack."
        )
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold floats, integers or bools, got {array.dtype}.")
    return array


def _is_pillow(image: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(image, module.Image)


def _as_shown(image: Any) -> NDArray[Any]:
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


def _for_jax(array: Pixels) -> Pixels:
    if isinstance(array, jax.Array):
        return array
    if array.dtype.itemsize >= 8:  # JAX would wrap 64-bit integers around, and has no longdouble.
        return array.astype(np.float64, copy=False)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _axes(shape: tuple[int, ...], data_format: str | None) -> str:
    rank = len(shape)
    if not 2 <= rank <= 4:
        raise ValueError(
            f"Expected an image or a batch of images, with 2 to 4 axes, got shape {shape}. "
            "Reshape it, or use jax.vmap for further batch axes."
        )
    if data_format is not None:
        if rank > len(data_format):
            raise ValueError(
                f"data_format={data_format!r} names {len(data_format)} axes, but the images have "
                f"shape {shape}. Name every axis, as in 'NCHW' or 'NHWC'."
            )
        return "HW" if rank == 2 else data_format[-rank:]
    if rank == 2:
        return "HW"
    first, last = "NCHW"[-rank:], "NHWC"[-rank:]
    fitting = [axes for axes in (first, last) if shape[axes.index("C")] <= _MAX_CHANNELS]
    if len(fitting) != 1:
        grey_batch = ", or 'NHW' for a batch of grey images" if rank == 3 else ""
        raise ValueError(
            f"Cannot tell which axis of shape {shape} holds the channels. "
            f"Pass data_format={first!r} or {last!r}{grey_batch}."
        )
    return fitting[0]


def _units(dtype: np.dtype[Any]) -> str:
    if not jnp.issubdtype(dtype, jnp.integer):
        return "float"
    return dtype.name if dtype.name in _NATURAL_MAX else "integer"


def _range(dtype1: np.dtype[Any], dtype2: np.dtype[Any], max_val: float | None) -> float:
    units = _units(dtype1)
    if units != _units(dtype2):
        raise TypeError(
            f"img1 is {dtype1.name} and img2 is {dtype2.name}, so their units may differ. "
            "Convert one to match the other: a uint8 image / 255 is a float image from 0 to 1."
        )
    if max_val is not None:
        return max_val
    if units == "integer":
        raise ValueError(
            f"{dtype1.name} images have no natural range. Pass max_val, such as max_val=255 "
            "for 8-bit values."
        )
    return _NATURAL_MAX.get(units, 1.0)


def _warn_about_range(first: Pixels, second: Pixels, max_val: float) -> None:
    # JAX arrays are left alone: reading one would wait for the device.
    peaks = [
        max(float(image.max()), -float(image.min()))
        for image in (first, second)
        if isinstance(image, np.ndarray) and image.size
    ]
    peak = max(peaks, default=0.0)
    too_large = peak > _FAR_OUTSIDE * max_val
    too_small = (
        len(peaks) == 2 and _units(first.dtype) == "float" and 0 < peak <= 1 and max_val >= 255
    )
    if too_large or too_small:
        warnings.warn(
            f"Pixel magnitudes {'reach' if too_large else 'reach only'} {peak:g}, but max_val is "
            f"{max_val:g}. Pass the range of the data as max_val, or rescale the images.",
            stacklevel=_callers_stacklevel(),
        )


def _callers_stacklevel() -> int:
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        level, frame = level + 1, frame.f_back
    return level

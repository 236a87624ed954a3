"""Input rules: which images and masks are accepted, and how their axes and range are read."""

import dataclasses
import inspect
import warnings
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from gradreduce.image_losses import _pillow
from gradreduce.image_losses._conventions import brightness
from gradreduce.image_losses._options import Scalar, checked, checked_range

Image: TypeAlias = Any  # A JAX array, a NumPy array or a Pillow image; Pillow is optional.
Pixels: TypeAlias = Array | NDArray[Any]

_SPATIAL = "DHW"
_MAX_CHANNELS = 4
_NATURAL_MAX = {"uint8": 255.0, "uint16": 65535.0}
# Noise and overshoot stay within this many times max_val; data in other units does not.
_FAR_OUTSIDE = 3
# As shares of max_val: noise takes neither both images' darkest pixels, nor one's mean, so far
# below 0.
_SIGNED_PIXEL, _SIGNED_MEAN = -0.25, -0.1


class Planes(NamedTuple):
    """Two images from 0 to `max_val`, in float32 or wider, with channels before the spatial axes.

    They are 0 where `valid`, if there is one, is false. Its other axes may have a length of 1.
    """

    x: Array
    y: Array
    valid: Array | None
    max_val: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ImagePair:
    """Two checked images. Their range is data, so that a new one does not recompile."""

    img1: Pixels
    img2: Pixels
    mask: Pixels | None
    low: Scalar | None
    max_val: Scalar
    range_is_traced: bool = dataclasses.field(metadata={"static": True})
    rounds_brightness: bool = dataclasses.field(metadata={"static": True})
    axes: str = dataclasses.field(metadata={"static": True})
    color: str | None = dataclasses.field(metadata={"static": True})
    crop: int = dataclasses.field(metadata={"static": True})

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return 3 if "D" in self.axes else 2

    def planes(self) -> Planes:
        """What is left to score once the mask, the range, the colour and the crop are applied."""
        dtype = jnp.float64 if jnp.float64 in (self.img1.dtype, self.img2.dtype) else jnp.float32
        max_val, channels = jnp.asarray(self.max_val, dtype), -self.rank - 1
        valid = None if self.mask is None else self._arrange(jnp.asarray(self.mask, bool))
        if self.color and valid is not None:
            valid = valid.all(channels, keepdims=True)

        def prepare(image: Pixels) -> Array:
            values = self._arrange(jnp.asarray(image, dtype))
            if self.low is not None:
                values -= jnp.asarray(self.low, dtype)
            if self.color and values.shape[channels] == 3:
                rgb = jnp.split(values, 3, channels)
                values = brightness(rgb, self.color, max_val, rounded=self.rounds_brightness)
            if valid is not None:
                values = jnp.where(valid, values, 0)
            if self.range_is_traced:
                # Scores depend on pixels / max_val alone, so this factor of 1 carries the whole
                # derivative by max_val. It is NaN unless max_val is positive and finite.
                values *= jnp.exp(lax.stop_gradient(jnp.log(max_val)) - jnp.log(max_val))
            return values

        return Planes(prepare(self.img1), prepare(self.img2), valid, lax.stop_gradient(max_val))

    def in_own_layout(self, planes: Array) -> Array:
        """Puts the channels of `planes` back where the images have them."""
        if "C" not in self.axes:
            return jnp.squeeze(planes, -self.rank - 1)
        return jnp.moveaxis(planes, -self.rank - 1, self.axes.index("C"))

    def _arrange(self, values: Array) -> Array:
        if "C" in self.axes:
            values = jnp.moveaxis(values, self.axes.index("C"), -self.rank - 1)
        else:
            values = jnp.expand_dims(values, -self.rank - 1)
        return values[..., *[slice(self.crop, -self.crop or None)] * self.rank]


def read_pair(
    img1: Image,
    img2: Image,
    mask: Image | None,
    max_val: Scalar | None,
    value_range: tuple[Scalar, Scalar] | None,
    data_format: str | None,
    color: str | None,
    crop: int,
    convention: str | None,
    *,
    from_black: bool = True,
) -> ImagePair:
    """Checks two images against each other and settles their layout and range.

    `from_black` is for metrics that change when both images are shifted alike.
    """
    low, max_val = checked_range(max_val, value_range)
    first, second, data_format = _as_arrays(img1, img2, checked("data_format", data_format))
    axes = _axes(first.shape, data_format)
    lengths = dict(zip(axes, first.shape, strict=True))
    _check_lengths(lengths, checked("color", color), crop := checked("crop", crop))
    mask = None if mask is None else _as_mask(mask, lengths)
    max_val = _range(first.dtype, second.dtype, max_val)
    is_traced = isinstance(max_val, Array)
    # JAX arrays are left alone: reading one would wait for the device.
    if (
        not isinstance(max_val, Array)
        and not isinstance(low, Array)
        and not isinstance(mask, Array)
    ):
        on_host = [image for image in (first, second) if isinstance(image, np.ndarray)]
        _warn_about_range(on_host, True if mask is None else mask, low, max_val, from_black)
    images = _for_jax(first), _for_jax(second)
    rounds = checked("convention", convention) != "basicsr" and _units(first.dtype) != "float"
    return ImagePair(*images, mask, low, max_val, is_traced, rounds, axes, color, crop)


def _as_arrays(
    img1: Image, img2: Image, data_format: str | None
) -> tuple[Pixels, Pixels, str | None]:
    """Two arrays of one shape, and their format, which a Pillow image settles."""
    images = {"img1": img1, "img2": img2}
    arrays: dict[str, Any] = {name: _as_array(name, image) for name, image in images.items()}
    modes = {name: image.mode for name, image in images.items() if _pillow.is_pillow(image)}
    if len(modes) == 2:
        arrays = dict(zip(arrays, _pillow.made_alike(*arrays.values()), strict=True))
    if modes:
        if "D" in (data_format or ""):
            raise ValueError(
                f"data_format={data_format!r} is for volumes, but a Pillow image is one slice. "
                "Join the slices with np.stack."
            )
        data_format = "NCHW" if (data_format or "").endswith("CHW") else "NHWC"
    for name in modes:
        if arrays[name].ndim == 3 and data_format == "NCHW":
            arrays[name] = np.moveaxis(arrays[name], -1, 0)
    first, second = arrays.values()
    if first.shape != second.shape:
        fix = "Images are never broadcast: crop, resize or repeat one of them."
        if len(modes) == 1 and first.shape[:2] == second.shape[:2]:
            fix = "Convert it to the other's channels with .convert('L') or .convert('RGB')."
        read = "".join(
            f"{name} is a Pillow image of mode {mode}, read upright as "
            f"{'grey' if arrays[name].ndim == 2 else 'RGB'}. "
            for name, mode in modes.items()
        )
        raise ValueError(
            f"img1 and img2 must have the same shape, got {first.shape} and {second.shape}. "
            f"{read}{fix}"
        )
    return first, second, data_format


def _as_array(name: str, image: Image) -> Pixels:
    array: Pixels
    if isinstance(image, Array):
        array = image
    elif _pillow.is_pillow(image):
        if _pillow.loses_depth(image):
            warn(
                f"{name} is a file of 16 bits a channel, of which Pillow keeps 8. To score them "
                "all, read it with cv2.imread(path, cv2.IMREAD_UNCHANGED) or tifffile.imread."
            )
        array = _pillow.as_shown(image)
    elif isinstance(image, np.ma.MaskedArray) and image.mask.any():
        raise TypeError(
            f"{name} has masked pixels, which would be scored. Use .filled(value), and pass "
            "mask=~image.mask to leave them out."
        )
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


def _as_mask(mask: Image, lengths: dict[str, int]) -> Pixels:
    """The mask with all of the images' axes, those that it lacks having a length of 1."""
    if _pillow.is_pillow(mask):
        if mask.has_transparency_data:
            raise ValueError(
                f"mask is a Pillow image of mode {mask.mode} with transparency, so it is unclear "
                "which pixels count. Pass mask.convert('RGBA').getchannel('A') for those that "
                "show, or an array of bools."
            )
        mask = _pillow.as_labels(mask)
    array = _as_array("mask", mask)
    if jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"mask must hold bools or integers, got {array.dtype}: it does not weigh pixels. "
            "Pass mask > 0, or another test that is true for those that count."
        )
    axes = "".join(lengths)
    forms = dict.fromkeys([axes, axes.replace("C", ""), "".join(a for a in axes if a in _SPATIAL)])
    for form in (form for form in forms if len(form) == array.ndim):
        own = dict(zip(form, array.shape, strict=True))
        if all(n == lengths[a] or (n == 1 and a not in _SPATIAL) for a, n in own.items()):
            return array.astype(bool).reshape([own.get(axis, 1) for axis in axes])
    shapes = " or ".join(str(tuple(lengths[axis] for axis in form)) for form in forms)
    raise ValueError(
        f"For {axes} images, mask must have shape {shapes}, got {array.shape}. "
        "Only its batch, time and channel axes may have a length of 1 instead."
    )


def _check_lengths(lengths: dict[str, int], color: str | None, crop: int) -> None:
    shape, side = tuple(lengths.values()), min(n for a, n in lengths.items() if a in _SPATIAL)
    if any(length == 0 for axis, length in lengths.items() if axis not in "NT"):
        raise ValueError(f"Images of shape {shape} have no pixels to compare.")
    if side <= 2 * crop:
        raise ValueError(
            f"crop={crop} is taken from every edge, and leaves nothing of images of shape {shape}."
        )
    if color and lengths.get("C", 1) not in (1, 3):
        raise ValueError(
            f"color={color!r} needs RGB or grey images, but {''.join(lengths)} images of shape "
            f"{shape} have {lengths['C']} channels. Keep the red, green and blue ones."
        )


def _for_jax(array: Pixels) -> Pixels:
    if isinstance(array, Array):
        return array
    if array.dtype.itemsize >= 8:  # JAX would wrap 64-bit integers around, and has no longdouble.
        return array.astype(np.float64, copy=False)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _axes(shape: tuple[int, ...], data_format: str | None) -> str:
    rank = len(shape)
    if not 2 <= rank <= max(4, len(data_format or "")):
        raise ValueError(
            f"Expected an image or a batch of images, with 2 to 4 axes, got shape {shape}. For "
            "videos pass data_format='NTHWC' or 'NTCHW', and for volumes 'NDHWC' or 'NCDHW'. "
            "Use jax.vmap for further batch axes."
        )
    if data_format is not None:
        spatial = "".join(axis for axis in data_format if axis in _SPATIAL)
        if not len(spatial) <= rank <= len(data_format):
            raise ValueError(
                f"data_format={data_format!r} names {len(data_format)} axes, but the images have "
                f"shape {shape}. Name every axis, as in 'NCHW' or 'NHWC'."
            )
        return spatial if rank == len(spatial) else data_format[-rank:]
    if rank == 2:
        return "HW"
    first, last = "NCHW"[-rank:], "NHWC"[-rank:]
    fitting = [axes for axes in (first, last) if shape[axes.index("C")] <= _MAX_CHANNELS]
    if len(fitting) != 1:
        others = ", or 'NHW' for a batch of grey images, or 'DHW' for a volume" if rank == 3 else ""
        raise ValueError(
            f"Cannot tell which axis of shape {shape} holds the channels. "
            f"Pass data_format={first!r} or {last!r}{others}."
        )
    return fitting[0]


def _units(dtype: np.dtype[Any]) -> str:
    if not jnp.issubdtype(dtype, jnp.integer):
        return "float"
    return dtype.name if dtype.name in _NATURAL_MAX else "integer"


def _range(dtype1: np.dtype[Any], dtype2: np.dtype[Any], max_val: Scalar | None) -> Scalar:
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


def _warn_about_range(
    images: list[NDArray[Any]], valid: Any, low: float | None, max_val: float, from_black: bool
) -> None:
    counted = [v if valid is True else v[np.broadcast_to(valid, v.shape)] for v in images]
    counted = [values for values in counted if values.size]
    ends = [(float(v.min()) - (low or 0), float(v.max()) - (low or 0)) for v in counted]
    peak = max((max(most, -least) for least, most in ends), default=0.0)
    too_large = peak > _FAR_OUTSIDE * max_val
    too_small = (
        len(ends) == 2 and _units(images[0].dtype) == "float" and 0 < peak <= 1 and max_val >= 255
    )
    if too_large or too_small:
        origin, span = ("", "max_val is") if low is None else (f" from {low:g}", "the range spans")
        warn(
            f"Pixel magnitudes {'reach' if too_large else 'reach only'} {peak:g}{origin}, but "
            f"{span} {max_val:g}. Pass the range of the data as max_val or value_range, or "
            "rescale the images."
        )
    elif from_black and low is None and _are_signed(counted, [end[0] for end in ends], max_val):
        warn(
            f"Pixels reach {min(ends)[0]:g}, but SSIM takes 0 for black, and so can score a signed "
            "image as equal to its negative. In place of max_val, pass the values of black and "
            "white, such as value_range=(-1, 1)."
        )


def _are_signed(images: list[NDArray[Any]], darkest: list[float], max_val: float) -> bool:
    if len(images) == 2 and max(darkest) < _SIGNED_PIXEL * max_val:
        return True
    limit = _SIGNED_MEAN * max_val
    return any(
        least < limit and np.minimum(image, 0).astype(float).mean() < limit
        for image, least in zip(images, darkest, strict=True)
    )


def warn(message: str) -> None:
    """Warns at the first line outside this package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)

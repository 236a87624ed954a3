"""Draws labelled images side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jax import Array
from PIL import Image, ImageDraw, ImageFont

GAP = 8
TEXT_HEIGHT = 26


def check_destination(path: Path) -> None:
    """Raises ValueError for a path that would fail only after training."""
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE or path.is_dir():
        raise ValueError(f"{path} must name an image file, such as denoised.png.")
    if not path.parent.is_dir():
        raise ValueError(f"The folder {path.parent} does not exist.")


def save_grid(path: Path, columns: Mapping[str, Array], captions: Sequence[str]) -> None:
    """Each column is a heading and a batch of squares from 0 to 1. Each row has a caption."""
    side = next(iter(columns.values())).shape[1]
    width, height = side + GAP, side + TEXT_HEIGHT
    page = Image.new(
        "RGB", (GAP + len(columns) * width, TEXT_HEIGHT + len(captions) * height), "white"
    )
    draw = ImageDraw.Draw(page)
    large, small = ImageFont.load_default(16), ImageFont.load_default(12)
    for column, (heading, images) in enumerate(columns.items()):
        left = GAP + column * width
        draw.text((left, 4), heading, "black", large)
        for row, image in enumerate(np.asarray(images)):
            pixels = np.rint(np.clip(image, 0, 1) * 255).astype(np.uint8)
            page.paste(Image.fromarray(pixels), (left, TEXT_HEIGHT + row * height))
    for row, caption in enumerate(captions):
        draw.text((GAP, (row + 1) * height + 3), caption, "dimgrey", small)
    page.save(path)

"""Reads the gradient shapes that a user lists in a file."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from gradreduce.cli._bench._presets import Shapes

FORMAT = (
    "one shape a line, such as '1024x1024' or 'dense/kernel: (3, 3, 64)', or JSON lists of sizes "
    "in any nesting of lists and objects"
)

_SIZES = r"[0-9]+(?:(?:\s*[x×*,;]\s*|\s+)[0-9]+)*"  # noqa: RUF001
_LINE = re.compile(
    rf"(?:.*[:=]\s*|[^\W\d]\S*\s+)?(?:(?:[a-z][\w.]*)?\(?[(\[]\s*({_SIZES})?[\s,]*[)\]]\)?|({_SIZES}))[\s,;]*"
)


def read_shapes(path: Path) -> Shapes:
    """Raises ValueError, with the line, for anything that is not a shape."""
    text = _decoded(path.read_bytes())
    try:
        document = json.loads(text)
    except json.JSONDecodeError:
        document = None
    shapes = _from_json(document) if isinstance(document, list | dict) else _from_lines(text)
    if not any(0 not in shape for shape in shapes):
        raise ValueError("it holds no shape with any elements")
    return shapes


def _decoded(data: bytes) -> str:
    # PowerShell's redirection writes UTF-16. Only digits matter, so odd letters may be lost.
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def _from_json(node: Any) -> Shapes:
    if isinstance(node, list) and all(type(size) is int and size >= 0 for size in node):
        return [tuple(node)]
    if not isinstance(node, list | dict):
        raise ValueError(f"{json.dumps(node)} is not part of a list of sizes")
    children = node.values() if isinstance(node, dict) else node
    return [shape for child in children for shape in _from_json(child)]


def _from_lines(text: str) -> Shapes:
    shapes = []
    for number, line in enumerate(text.splitlines(), start=1):
        if not (content := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(content)):
            raise ValueError(f"line {number}, {content[:60]!r}, is not a shape")
        shapes.append(tuple(map(int, re.findall("[0-9]+", match[1] or match[2] or ""))))
    return shapes

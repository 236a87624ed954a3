"""The gradient shapes to measure: those of well-known models, or a user's, from a file."""

import json
import re
from pathlib import Path
from typing import Any

Shapes = list[tuple[int, ...]]

FORMAT = (
    "one shape a line, such as '1024x1024' or 'dense/kernel: (3, 3, 64)', or JSON lists of sizes "
    "in any nesting of lists and objects"
)

_SIZES = r"[0-9]+(?:(?:\s*[x×*,;]\s*|\s+)[0-9]+)*"  # noqa: RUF001
_LINE = re.compile(
    rf"(?:.*[:=]\s*|[^\W\d]\S*\s+)?(?:(?:[a-z][\w.]*)?\(?[(\[]\s*({_SIZES})?[\s,]*[)\]]\)?|({_SIZES}))[\s,;]*"
)


def _resnet50() -> Shapes:
    def normalised(size: int, inputs: int, outputs: int) -> Shapes:
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    shapes, inputs = normalised(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += normalised(1, inputs, 4 * width)
        for _ in range(blocks):
            shapes += normalised(1, inputs, width) + normalised(3, width, width)
            shapes += normalised(1, width, 4 * width)
            inputs = 4 * width
    return [*shapes, (inputs, 1000), (1000,)]


def _gpt2(width: int = 768) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    dense = ((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width))
    block = 2 * norm + [shape for matrix in dense for shape in (matrix, matrix[1:])]
    return [(50257, width), (1024, width), *12 * block, *norm]


PRESETS: dict[str, Shapes] = {
    "matrices": [(1024, 1024) for _ in range(8)],
    "resnet50": _resnet50(),
    "gpt2": _gpt2(),
}


def read_shapes(path: Path) -> Shapes:
    """Raises ValueError, with the line, for anything that is not a shape."""
    text = path.read_text(encoding="utf-8-sig")
    try:
        document = json.loads(text)
    except json.JSONDecodeError:
        document = None
    shapes = _from_json(document) if isinstance(document, list | dict) else _from_lines(text)
    if not any(0 not in shape for shape in shapes):
        raise ValueError("it holds no shape with any elements")
    return shapes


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

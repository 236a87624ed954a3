"""The gradient shapes to measure: those of well-known models, or a user's, from a file."""

import json
import math
import re
from pathlib import Path
from typing import Any

Shapes = list[tuple[int, ...]]

UTF_8 = "utf-8-sig"  # with or without a byte order mark
FORMAT = (
    "JSON lists of sizes in any nesting of lists and objects, which is safest, or one shape a "
    "line, such as '1024x1024' or 'dense/kernel: (3, 3, 64)'"
)
MOST_LEAVES, MOST_AXES, MOST_DEPTH, MOST_ELEMENTS = 10_000, 32, 100, 2**40

_SIZES = r"[0-9]+(?:(?:\s*[x×*,;]\s*|\s+)[0-9]+)*"  # noqa: RUF001
_LINE = re.compile(
    rf"(?:.*[:=]\s*|[^\W\d][^\s,;]*[,;]?\s+)?"
    rf"(?:(?:[a-z][\w.]*)?\(?[(\[]\s*({_SIZES})?[\s,]*[)\]]\)?|({_SIZES}))[\s,;]*"
)
# Such as #DIV/0!, #N/A, a column too narrow, and Err:502. They would pass for comments or names.
_SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[^\W\d_a-z](?:/|[^\W_a-z])|###[,;\t][0-9]|\bErr:[0-9]")
_TOO_DEEP = f"it nests more than {MOST_DEPTH} levels deep"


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


def read_shapes(path: Path, encoding: str = UTF_8) -> Shapes:
    """Raises ValueError, with the line, for anything that is not plainly a shape."""
    text = path.read_text(encoding)
    try:
        # Numbering an object's members keeps those whose names repeat.
        document = json.loads(
            text, object_pairs_hook=lambda pairs: dict(enumerate(v for _, v in pairs))
        )
    except json.JSONDecodeError:
        document = None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    shapes = _from_json(document) if isinstance(document, list | dict) else _from_lines(text)
    if all(0 in shape for shape in shapes):
        raise ValueError("it holds no shape with any elements")
    if len(shapes) > MOST_LEAVES:
        raise ValueError(f"it holds {len(shapes):,} shapes, and the limit is {MOST_LEAVES:,}")
    for number, shape in enumerate(shapes, start=1):
        if len(shape) > MOST_AXES or math.prod(filter(None, shape)) > MOST_ELEMENTS:
            raise ValueError(
                f"shape {number} is beyond the limit of {MOST_AXES} axes and 2**40 elements"
            )
    return shapes


def _from_json(node: Any, depth: int = 1) -> Shapes:
    if depth > MOST_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(node, list) and all(type(size) is int and size >= 0 for size in node):
        return [tuple(node)]
    if not isinstance(node, list | dict):
        raise ValueError(f"{json.dumps(node)[:60]} is not part of a list of sizes")
    children = node.values() if isinstance(node, dict) else node
    return [shape for child in children for shape in _from_json(child, depth + 1)]


def _from_lines(text: str) -> Shapes:
    shapes = []
    for number, line in enumerate(text.splitlines(), start=1):
        content, place = line.partition("#")[0].strip(), f"line {number}, {line.strip()[:60]!r},"
        # Within a comment, anything goes.
        if _SPREADSHEET_ERROR.search(re.sub(r"(?<!#)#+ .*", "", line)):
            raise ValueError(f"{place} holds a spreadsheet's error. Start a comment with '# '")
        if not content:
            continue
        if not (match := _LINE.fullmatch(content)):
            raise ValueError(f"{place} is not a shape")
        sizes = match[1] or match[2] or ""
        if _may_split_a_number(sizes, is_bracketed=not match[2]):
            raise ValueError(
                f"{place} is ambiguous. Write each size in digits alone, with 'x' between sizes"
            )
        shapes.append(tuple(map(int, re.findall("[0-9]+", sizes))))
    return shapes


def _may_split_a_number(sizes: str, is_bracketed: bool) -> bool:
    """Whether a separator could as well mark thousands or decimals, as in '50,257 x 768'."""
    separators = set(re.findall("[^0-9]+", sizes))
    kinds = {re.sub("[×*]", "x", separator.strip()) for separator in separators}  # noqa: RUF001
    before_three_digits = set(
        re.findall(r"(?<![0-9]{4})(?<=[0-9])([,\s])(?=[0-9]{3}(?![0-9]))", sizes)
    )
    marks = before_three_digits - {"\t"}
    return (
        len(kinds) > 1
        or bool(marks and (len(separators) > 1 or marks - {",", " "}))
        or bool(re.search("(?<![0-9])0[0-9]", sizes))
        or (not is_bracketed and bool(re.fullmatch("[0-9]{1,3}(,[0-9]{3})+", sizes)))
    )

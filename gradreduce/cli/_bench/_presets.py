"""The gradient shapes of well-known models."""

Shapes = list[tuple[int, ...]]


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

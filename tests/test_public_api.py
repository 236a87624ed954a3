"""The public names and signatures are pinned and documented, and importing them is cheap.

After a deliberate change, run this file to rewrite public_api.txt. Lines of released_api.txt are
never changed or removed: a release appends its new ones.
"""

import ast
import dataclasses
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest

import gradreduce as gr

PINNED = Path(__file__).with_name("public_api.txt")
RELEASED = Path(__file__).with_name("released_api.txt")
MODULES = [gr, gr.bprop, gr.compression, gr.image_losses]
OPERATORS = ("__add__", "__call__")
# JAX's pytree protocol, which users never call.
HOOKS = ("tree_flatten_with_keys", "tree_unflatten")
EXTRAS = [
    "IPython",
    "PIL",
    "dm_pix",
    "equinox",
    "flax",
    "hypothesis",
    "jax.experimental.pallas",
    "matplotlib",
    "orbax",
    "pytest",
    "skimage",
    "sklearn",
    "tensorstore",
    "torch",
    "tqdm",
]


def members(cls):
    """What the package itself defines on a class, less the fields that its signature shows."""
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    ours = [base for base in cls.__mro__ if base.__module__.startswith("gradreduce")]
    for name in sorted({name for base in ours for name in vars(base)} - fields - set(HOOKS)):
        if not name.startswith("_") or name in OPERATORS:
            yield name, getattr(cls, name)


def public_objects():
    for module in MODULES:
        for name in sorted(module.__all__):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path, value
            if inspect.isclass(value):
                yield from ((f"{path}.{member}", item) for member, item in members(value))
    for name, compressor in members(gr.Compression):
        for member, item in members(type(compressor)):
            yield f"gradreduce.Compression.{name}.{member}", item


def described(path, value):
    if not callable(value):
        return f"{path} = {value!r}" if isinstance(value, bool | int | float | str) else path
    # Annotations are left out: each version of Python and JAX prints them differently.
    parameters = inspect.signature(value).parameters.values()
    bare = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    return f"{path}{inspect.Signature(bare)}"


def listing():
    return [described(path, value) for path, value in public_objects()]


def has_docstring(value):
    if inspect.isclass(value):
        # A dataclass without one is given its signature.
        return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")
    return bool(inspect.getdoc(value))


def test_names_and_signatures_are_the_pinned_ones():
    assert listing() == PINNED.read_text().splitlines()


def parameters(line):
    """The positional and the keyword-only parameters of a line, each as (name, default)."""
    arguments = ast.parse(f"def f{line[line.index('(') :]}: pass").body[0].args
    names = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(names) - len(arguments.defaults)) + arguments.defaults
    return [
        [(name.arg, value and ast.unparse(value)) for name, value in zip(*pair, strict=True)]
        for pair in ((names, defaults), (arguments.kwonlyargs, arguments.kw_defaults))
    ]


def accepts_every_call(current, released):
    if "(" not in released or "(" not in current:
        return current == released
    (positional, named), (old_positional, old_named) = parameters(current), parameters(released)
    others = {*positional[len(old_positional) :], *named}
    return (
        positional[: len(old_positional)] == old_positional
        and others >= set(old_named)
        and all(default is not None for _, default in others - set(old_named))
    )


def test_what_was_released_still_works():
    def path(line):
        return line.partition("(")[0].partition(" ")[0]

    current = {path(line): line for line in listing()}
    released = RELEASED.read_text().splitlines()
    assert [x for x in released if not accepts_every_call(current.get(path(x), ""), x)] == []


@pytest.mark.parametrize(
    ("current", "is_kept"),
    [
        ("f(a, b=1, c=2, *, k=3, new=4)", True),
        ("f(a, b=1, k=3)", True),
        ("f(a, *, b=1, k=3)", False),
        ("f(a, b=2, *, k=3)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, k=3, needed)", False),
        ("", False),
    ],
)
def test_a_signature_may_grow_but_not_shrink(current, is_kept):
    assert accepts_every_call(current, "f(a, b=1, *, k=3)") == is_kept


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_no_public_name_is_left_out_of_all(module):
    found = {name for name, value in vars(module).items() if not inspect.ismodule(value)}
    assert {name for name in found if not name.startswith("_")} <= set(module.__all__)


def test_everything_public_has_a_docstring():
    lacking = [
        path
        for path, value in [("gradreduce", gr), *public_objects()]
        if (callable(value) or inspect.ismodule(value) or isinstance(value, property))
        and not has_docstring(value)
    ]
    assert lacking == []


def test_importing_starts_no_backend_and_loads_no_extra():
    script = """
import json, sys
import gradreduce, gradreduce.cli
loaded = list(sys.modules)
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 3)  # Too late, once a backend has started.
print(json.dumps([jax.device_count(), loaded]))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    devices, loaded = json.loads(result.stdout)
    assert devices == 3
    assert [name for name in EXTRAS if name in loaded] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n")

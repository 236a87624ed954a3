"""The code in the README, the docs and the docstrings runs, and links lead somewhere."""

import inspect
import re
import sys
from pathlib import Path

import api_reference
import jobs
import pytest
from frameworks import nnx_or_skip

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def script_of(text):
    """A page's Python blocks, each on its own lines so that a traceback points into the page."""
    lines = [""] * text.count("\n")
    for block in FENCE.finditer(text):
        indent, language, code = block.groups()
        if language == "python":
            first = text.count("\n", 0, block.start(3))
            for offset, line in enumerate(code.splitlines()):
                lines[first + offset] = line.removeprefix(indent)
    return "\n".join(lines)


def anchors_of(text):
    """The anchors that GitHub gives a page's headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.+)$", FENCE.sub("", text), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        choices = [slug, *(f"{slug}-{repeat}" for repeat in range(1, len(anchors) + 1))]
        anchors.add(next(choice for choice in choices if choice not in anchors))
    return anchors


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    for link in re.findall(r"\]\(([^)\s]+)", prose):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        has_anchor = anchor and target.suffix == ".md"
        if not target.exists() or (
            has_anchor and anchor not in anchors_of(target.read_text(encoding="utf-8"))
        ):
            yield link


def runs():
    """Each page gets four devices. The README also gets one, as it will from most readers."""
    for page in PAGES:
        if script_of(page.read_text(encoding="utf-8")).strip():
            yield pytest.param(page, 4, id=page.name, marks=pytest.mark.slow)
            if page == README:
                yield pytest.param(page, 1, id=f"{page.name}-one-device")


@pytest.mark.parametrize(("page", "devices"), list(runs()))
def test_code_runs(page, devices, tmp_path):
    # In a new process, a page can lean on nothing that the tests have imported or configured.
    script = tmp_path / f"{page.name}.py"
    script.write_text(script_of(page.read_text(encoding="utf-8")), encoding="utf-8")
    environment = {"JAX_NUM_CPU_DEVICES": devices}
    if "import nnx" in script.read_text(encoding="utf-8"):
        nnx_or_skip()
    with jobs.Process([sys.executable, script], environment, cwd=tmp_path) as process:
        result = process.wait()
    assert result.status == 0, result


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_the_api_reference_is_current():
    stored = api_reference.PAGE.read_text(encoding="utf-8")
    assert stored == api_reference.page(), "Run `make docs`."


def test_every_public_function_and_class_has_an_example():
    entries = api_reference.entries()
    assert [name for name, value in entries if ">>>" not in inspect.getdoc(value)] == []


@pytest.mark.slow
def test_the_examples_in_docstrings_run(tmp_path):
    # In a new process, as some examples join a job or handle signals.
    command = [sys.executable, api_reference.__file__, "examples"]
    with jobs.Process(command, cwd=tmp_path) as process:
        result = process.wait()
    assert result.status == 0, result
    assert int(re.search(r"(\d+) examples ran", result.stdout)[1]) > len(api_reference.entries())


def test_a_docstring_becomes_markdown():
    docstring = (
        "Adds.\n\nArgs:\n    a: One\n        number.\n    *b: More.\n\n>>> 1\n1\n\n>>> 2\n2\n\nEnd."
    )
    assert api_reference.markdown(docstring) == (
        "Adds.\n\nArgs:\n\n- `a`: One number.\n- `*b`: More.\n\n"
        "```pycon\n>>> 1\n1\n\n>>> 2\n2\n```\n\nEnd."
    )


def test_the_checks_see_what_they_should(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n```python\nx = f[0](1)\n# Comment\n```\n```sh\nls\n```\n"
        "- item\n  ```python\n  y = x\n  ```\n# A b c\n"
        "[1](#a-b-c) [2](page.md#a-b-c-1) [3](#comment) [4](gone.md) [5](https://example.org)\n"
    )
    lines = dict(enumerate(script_of(page.read_text()).splitlines(), start=1))
    assert {n: line for n, line in lines.items() if line} == {
        3: "x = f[0](1)",
        4: "# Comment",
        11: "y = x",
    }
    assert list(broken_links(page)) == ["#comment", "gone.md"]

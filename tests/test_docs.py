"""The manual's Python examples run, and its links lead somewhere."""

import io
import os
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests.training.pictures import scene
from tests.training.runs import exit_codes
from tests.training.samples import make_gaic

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(
    r"^(<!-- not run: .+ -->\n+)?```python\n((?s:.*?))^```\n(?:\n```text\n((?s:.*?))^```)?", re.MULTILINE
)


def examples(page):
    """Each one's code, padded so that a traceback gives the page's line, and the output shown after it."""
    text = page.read_text()
    found = (match for match in EXAMPLE.finditer(text) if not match[1])
    return [("\n" * text.count("\n", 0, match.start(2)) + match[2], match[3]) for match in found]


def run_examples(page, folder):
    os.chdir(folder)
    namespace = {"__name__": "__main__"}
    for code, shown in examples(page):
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page, "exec"), namespace)
        assert shown in (None, printed.getvalue()), printed.getvalue()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "holiday").mkdir()
    for name in ("photo.jpg", "holiday/beach.jpg", "holiday/dinner.jpg"):
        scene().resize((1600, 1200)).save(tmp_path / name)
    make_gaic(tmp_path / "GAIC", train=4, test=2)
    assert exit_codes((run_examples, page, tmp_path)) == [0]  # in a process, as some change what imports find


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"

"""The examples in the README and the manual run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^(?P<not_run><!-- not run: .*? -->\s*)?```python\n(?P<code>(?s:.*?))^```", re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python"), "an example is indented or not closed"
    for example in examples:
        lines_before = "\n" * text.count("\n", 0, example.start("code"))  # so that tracebacks point into the page
        code = compile(lines_before + example["code"], page, "exec")
        if not example["not_run"]:
            exec(code, namespace)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for file, anchor in LOCAL_LINK.findall(prose):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"

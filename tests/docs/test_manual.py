"""The manual's links lead somewhere, and it and the source name only files that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = ["api", "cli", "core", "estimator", "examples", "executor", "include", "profiles"]
FOLDERS += ["python", "scheduler", "scripts", "tests"]
SOURCE_PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./*-]*")
PAGE_PATH = re.compile(r"(?<![\w./-])docs/[\w/-]+\.md(?:#[\w-]+)?")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def resolves(link, origin):
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page))


@every_page
def test_links_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


@every_page
def test_headings_differ(page):
    names = anchors(page)
    assert [name for name in names if names.count(name) > 1] == []


@every_page
def test_source_paths_exist(page):
    paths = [path.rstrip("./") for path in SOURCE_PATH.findall(page.read_text())]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    linked = {ROOT / link.partition("#")[0] for link in links(readme)}
    assert set(manual) - linked == set()


def test_the_source_names_pages_that_exist():
    files = [path for folder in [*FOLDERS, ".ci"] for path in (ROOT / folder).rglob("*")]
    named = [
        (str(file.relative_to(ROOT)), link)
        for file in [ROOT / "Makefile", ROOT / "pyproject.toml", *files]
        if "__pycache__" not in file.parts and file.is_file() and file.suffix != ".so"
        for link in PAGE_PATH.findall(file.read_text(errors="replace"))
    ]
    assert named
    assert [pair for pair in named if not resolves(pair[1], ROOT / "README.md")] == []


@pytest.mark.parametrize(
    ("source", "row"),
    [
        ("field_table.c", r'\{"(\w+)",\s+"[\w-]+",'),
        ("models.c", r'\{\{"([\w.-]+)",'),
        ("config_keys.c", r'\{"(\w+)",\s+[\w| ]+,\s+\{'),
    ],
)
def test_the_formats_name_each_field_and_model_of_a_run(source, row):
    names = re.findall(row, (ROOT / "core/training" / source).read_text())
    page = (ROOT / "docs/reference/formats.md").read_text()
    assert names
    assert [name for name in names if f"`{name}`" not in page] == []

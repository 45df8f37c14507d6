"""Runs the `python` blocks of each page, in order, in one namespace."""

import re
import runpy
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def _name(page):
    return str(page.relative_to(ROOT))


def _blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if _blocks(page)], ids=_name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(_blocks(page)))
    runpy.run_path(str(script), run_name="__main__")


def test_the_guide_for_newcomers_runs_on_two_ranks(ranks, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(_blocks(ROOT / "docs" / "migrating.md")))

    def job():
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            model = runpy.run_path(str(script), run_name="__main__")["model"]
        return model.weight.to_local().shape

    assert ranks(2).run(job) == [(2, 8)] * 2


@pytest.mark.parametrize("page", PAGES, ids=_name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in _anchors(target), f"{path}#{anchor}"

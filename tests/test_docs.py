"""The manual's code runs, its links lead somewhere, and its generated page is current."""

import dataclasses
import re
import runpy
from pathlib import Path

import pytest

import tfrl

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- needs a cluster -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(BLOCK.findall(page.read_text()), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_config_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "config_page.py"))
    assert generator["PAGE"].read_text() == generator["render"](), "Run python docs/config_page.py"


def test_the_config_page_is_the_same_on_any_machine(monkeypatch):
    generator = runpy.run_path(str(ROOT / "docs" / "config_page.py"))
    for config_class in (tfrl.ApexDQNConfig, tfrl.ApexDDPGConfig):
        with_more_cores = dataclasses.replace(config_class.options["num_env_runners"], default=7)
        monkeypatch.setitem(config_class.options, "num_env_runners", with_more_cores)
    assert generator["PAGE"].read_text() == generator["render"]()

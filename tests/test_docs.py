"""The manual's code runs, its links lead somewhere, and its generated page is current."""

import dataclasses
import re
import runpy
from pathlib import Path

import pytest

import tfrl

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- (?:needs a cluster|not run: .+) -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)


def blocks_to_run(text):
    return [code for excuse, code in BLOCK.findall(text) if not excuse]


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def test_only_a_block_with_a_reason_is_skipped():
    above = ["<!-- needs a cluster -->", "<!-- not run: needs MLflow -->", "<!-- not run: -->", "<!-- table -->", ""]
    text = "".join(f"{line}\n```python\n{number}\n```\n" for number, line in enumerate(above))
    assert blocks_to_run(text) == ["2\n", "3\n", "4\n"]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_to_run(page.read_text())], ids=name_of)
def test_the_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks_to_run(page.read_text()), 1):
        exec(compile(block, f"{name_of(page)}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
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

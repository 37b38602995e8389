"""The manual's list of commands and flags is that of the parsers."""

import re
import runpy
from pathlib import Path

from tfrl import cli

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "command_line_page.py"))


def test_the_page_is_current():
    assert GENERATOR["PAGE"].read_text() == GENERATOR["render"](), "Run python docs/command_line_page.py"


def test_it_has_every_command_and_each_argument_has_help():
    assert re.findall(r"^## tfrl (\w+)", GENERATOR["render"](), re.MULTILINE) == list(cli._COMMANDS)
    assert all(action.help for make in GENERATOR["PARSERS"] for action in make().arguments)

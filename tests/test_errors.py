"""Users' text in errors and on the command line."""

import pytest

import tfrl
from tfrl.cli import main
from tfrl.errors import printable, warn_idle


def test_only_what_a_terminal_would_obey_is_written_out():
    assert printable("\x1b]0;x\x07 \r \x9b \u202e \udc80") == r"\x1b]0;x\x07 \r \x9b \u202e \udc80"
    ordinary = "速度\u3000é\tC:\\runs\n2"
    assert printable(ordinary) == ordinary


def test_errors_warnings_and_commands_hold_no_escape_codes(capsys, tmp_path):
    assert str(tfrl.DataError("a\x1b[2J")) == r"a\x1b[2J"
    with pytest.warns(UserWarning, match=r"a\\x1b"):
        warn_idle("a\x1b[2J", "it is a test")
    for words in (["evaluate", str(tmp_path / "\x1b[2J")], ["evaluate", "run", "--\x1b[2J"]):
        assert main(words)
        printed = "".join(capsys.readouterr())
        assert r"\x1b[2J" in printed and "\x1b" not in printed

"""An environment of dm_env on the command line."""

from pathlib import Path

import pytest
from cli_support import SMALL

pytestmark = pytest.mark.slow

ENV = "time_step_envs:Corridor"


def test_a_class_is_trained_evaluated_filmed_and_recorded(cli):
    assert "mean length 4" in cli(f"train ppo {ENV} {SMALL} --env-config.length 4 --total-steps 16 --out run")
    assert "Video of 4 steps" in cli(f"evaluate run --env {ENV} --episodes 1 --video clip.gif")
    assert Path("clip.gif").read_bytes().startswith(b"GIF")
    assert "2 terminated" in cli(f"record run --env {ENV} --steps 8 --out data")

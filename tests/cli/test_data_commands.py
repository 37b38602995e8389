"""`tfrl record`, and `tfrl train` on data."""

from pathlib import Path

import pytest

import tfrl

pytestmark = pytest.mark.slow

SMALL = "--compile graph --seed 0 --model.fcnet-hiddens 4 --train-batch-size 8"


def test_from_chance_to_a_policy_to_its_own_recording(cli):
    assert "220 transitions in 2 episodes" in cli("record --random --env Pendulum-v1 --steps 220 --out 2024")
    assert "220 transitions" in cli(f"train iql --data 2024 {SMALL} --total-steps 2")
    assert Path("runs/iql-2024/saved_model/saved_model.pb").exists()
    cli("train iql --out runs/iql-2024 --resume --total-steps 3")
    assert tfrl.load("runs/iql-2024/checkpoint").env_steps == 3
    assert "mean return" in cli("evaluate runs/iql-2024 --env Pendulum-v1 --episodes 1")
    assert "--env" in cli("evaluate runs/iql-2024", 1)
    cli("plot runs --metric learners/critic_loss")
    assert "--overwrite" in cli("record runs/iql-2024 --env Pendulum-v1 --out 2024", 1)
    cli("record runs/iql-2024 --env Pendulum-v1 --steps 9 --greedy --out 2024 --overwrite")
    rows = tfrl.Dataset.load("2024").transitions()
    greedy = tfrl.load_policy("runs/iql-2024/checkpoint").compute_actions(rows["obs"], explore=False)[0]
    assert (len(greedy), rows["actions"]) == (9, pytest.approx(greedy, abs=1e-5))


def test_with_an_environment_and_into_a_replay(cli):
    cli("record --random --env CartPole-v1 --steps 50 --out data")
    assert "Final evaluation" in cli(f"train cql CartPole-v1 --data data {SMALL} --total-steps 1 --eval-episodes 1")
    cli(f"train dqn CartPole-v1 --no-preset --data data {SMALL} --total-steps 1 --eval-episodes 0 --out dqn")
    dqn = tfrl.load("dqn/checkpoint")
    assert len(dqn.replay) == 50 + dqn.env_steps


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train td3+bc", 1, "--data PATH"),
        ("train bc --data missing", 1, "does not exist"),
        ("train bc --data missing --eval-every 5", 1, "needs an environment"),
        ("train bc CartPole-v1 --data missing --patience 5", 1, "need --eval-every"),
        ("record --out data", 2, "either PATH or --random"),
        ("record --random --out data", 2, "needs --env"),
    ],
)
def test_refusals_leave_nothing_behind(cli, line, status, message):
    assert message in cli(line, status)
    assert not list(Path().iterdir())

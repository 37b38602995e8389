"""`tfrl record`, and `tfrl train` on data."""

from pathlib import Path

import pandas as pd
import pytest
from probes import TINY, Counter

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


def test_from_a_table_and_on_with_no_flags(cli, monkeypatch):
    days = [f"{day:02}/01/2026" for day in (3, 1, 2)]
    log = {"shop": list("aaabbb"), "day": days * 2, "stock_kg": range(6), "city": "Ulm", "kg": [3, 1, 2] * 2}
    pd.DataFrame(log | {"profit": range(6)}).to_csv("orders.csv", sep=";")
    columns = "--data orders.csv --features stock_kg,city --action kg --reward profit --episode shop --time day"
    assert "--time-format" in cli(f"train iql {columns}", 1)
    line = f"train iql {columns} --time-format %d/%m/%Y --action-low -1 --action-high 9 {SMALL} --total-steps 2"
    assert "4 transitions in 2 episodes" in cli(line)
    monkeypatch.chdir("runs")
    cli("train iql --out iql-orders.csv --resume --total-steps 3")
    iql = tfrl.load("iql-orders.csv/checkpoint")
    assert (iql.env_steps, iql.data.transitions()["obs"]["stock_kg"].tolist()) == (3, [1, 2, 4, 5])
    assert (iql.policy.action_space.low.tolist(), iql.policy.action_space.high.tolist()) == ([-1], [9])


def test_a_bandit_from_a_table(cli):
    log = pd.DataFrame({"country": ["de", "de", "fr", "fr"], "item": ["hat", "bag"] * 2, "click": [1, 0, 0, 1]})
    log.to_parquet("clicks.parquet")
    line = "train linucb --data clicks.parquet --features country --action item --reward click --half-life 99 --out run"
    assert "2 arms" in cli(line)
    assert "--overwrite" in cli(line, 1)
    policy = tfrl.load_policy("run/checkpoint")
    assert policy.compute_actions(log[1:3], explore=False)[0].tolist() == ["hat", "bag"]
    assert isinstance(policy.exploration, tfrl.exploration.UpperConfidenceBound) and policy.config.half_life == 99
    assert Path("run/saved_model/saved_model.pb").exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train td3+bc", 1, "--data PATH"),
        ("train bc --data missing", 1, "does not exist"),
        ("train bc --data missing --eval-every 5", 1, "needs an environment"),
        ("train bc CartPole-v1 --data missing --patience 5", 1, "need --eval-every"),
        ("train bc --data log.csv --features x", 2, "needs --data, --features, --action and --reward"),
        ("train lints --data log.csv", 2, "needs --data, --features"),
        ("train lints --data log.csv --features x --action a --reward r --time t", 2, "--time is not for a bandit"),
        ("train lints --data log.csv --features x --action a --reward r --resume", 1, "takes no --resume"),
        ("record --out data", 2, "either PATH or --random"),
        ("record --random --out data", 2, "needs --env"),
    ],
)
def test_refusals_leave_nothing_behind(cli, line, status, message):
    assert message in cli(line, status)
    assert not list(Path().iterdir())


def test_each_command_gives_a_class_the_env_config_that_it_had_in_python(cli):
    tfrl.VPG(Counter, env_config={"lengths": [5]}, model=TINY, compile="eager").save("run/checkpoint")
    assert "mean length 5" in cli("evaluate run --env probes:Counter")
    assert "10 transitions in 2 episodes" in cli("record run --env probes:Counter --steps 10 --out data")
    assert "mean length 5" in cli("train vpg probes:Counter --out run --resume --total-steps 1")

"""`tfrl train`: new, resumed and replaced runs."""

import json
from pathlib import Path

import pytest
from cli_support import MATCH, SMALL, logged_steps, saved_steps

from tfrl.storage import checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("spelling", ["apex-dqn", "apex_dqn", "APEXDQN", "Ape-X-DQN"])
def test_an_algorithm_may_be_spelt_in_any_case(cli, spelling):
    assert "config fields of ApexDQN" in cli(f"train {spelling} -h")


def test_a_run_resumes_where_it_was_moved_and_can_be_replaced(cli, run):
    assert (run / "saved_model" / "saved_model.pb").exists()
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"half a li')
    printed = cli("train PPO --out run --resume --total-steps 64 --lr 0.125")
    assert "at step 32" in printed
    assert saved_steps() == 64
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[3])
    assert (last["env_runners"]["num_env_steps_sampled_lifetime"], last["learners"]["lr"]) == (48, 0.125)

    (run / "notes.txt").write_text("mine")
    printed = cli(f"train ppo CartPole-v1 {SMALL} --total-steps 16 --out run --overwrite")
    assert "the preset CartPole-v1" in printed
    assert (saved_steps(), logged_steps(), len(list(run.glob("events.*")))) == (16, [16], 1)
    assert (run / "notes.txt").read_text() == "mine"
    assert printed.partition("Final evaluation: ")[2].splitlines()[0] in cli("evaluate run")


@pytest.mark.parametrize(
    "line",
    [
        "dqn --learning-starts 8 --train-batch-size 4 --training-intensity 1",
        "sac --learning-starts 99 --env-config.continuous true --model.fcnet-hiddens 4",
        "linucb",
    ],
)
def test_each_family_trains_and_evaluates(cli, line):
    printed = cli(f"train {line} {MATCH} --total-steps 16 --compile graph --eval-episodes 2")
    assert "no preset" in printed
    (folder,) = Path("runs").iterdir()
    assert saved_steps(folder) >= 16
    assert printed.partition("Final evaluation: ")[2].splitlines()[0] in cli(f"evaluate {folder} --episodes 2")


def test_evaluation_keeps_the_best_and_stops_early(cli):
    flags = "--lr 0.1 --total-steps 9999 --eval-every 32 --eval-episodes 2 --keep-best --stop-at-return 4"
    printed = cli(f"train ppo {MATCH} {SMALL} {flags} --out run")
    assert "Stopped early" in printed
    assert f"Evaluation at step {saved_steps()}: 4.0" in printed
    assert "mean return 4.0" in cli("evaluate run/best")
    assert "run/best_saved_model" in cli("export run/best")


def test_a_resumed_run_has_its_flags_for_evaluation_stopping_and_logs_again(cli):
    flags = "--lr 0 --eval-every 16 --eval-episodes 1 --keep-best --patience 48 --log-dir logs"
    cli(f"train ppo {MATCH} {SMALL} --no-normalize-observations {flags} --total-steps 32 --out run")
    resume = f"train ppo {MATCH} --out run --resume --total-steps 96"
    printed = cli(resume)
    assert all(part in printed for part in ("Evaluation at step 48", "Stopped early", "run/best", "over 1 episodes"))
    assert logged_steps("logs") == [16, 32, 48, 64]
    assert "Evaluation at" not in cli(f"{resume} --patience none --eval-every none --no-keep-best")
    assert saved_steps() == 96
    assert "needs --eval-every" in cli(f"{resume} --keep-best", status=2)


def test_a_policy_class_of_the_users_is_named_on_the_command_line(cli):
    Path("my_policies.py").write_text(
        "import tfrl\nMine = tfrl.VPGPolicy.with_updates(name='Mine', get_default_config=lambda: {'spice': 1.0})\n"
    )
    mine = "--policy-class my_policies:Mine"
    cli(f"train vpg {MATCH} {mine} --spice 2 --total-steps 0 --compile graph --eval-episodes 0 --out run")
    assert checkpoint.read_manifest("run/checkpoint")["config"]["spice"] == 2
    assert "Pass --policy-class MODULE:Mine" in cli("evaluate run", status=1)
    assert "over 1 episodes" in cli(f"evaluate run {mine} --episodes 1")


def test_overwriting_a_run_keeps_the_users_files_in_it(cli, run):
    mine = [run / name for name in ("checkpoint/notes", "saved_model/assets.extra/labels", "events.out.tfevents.1.me")]
    for file in mine:
        file.write_text("mine")
    cli(f"train ppo {MATCH} {SMALL} --total-steps 16 --eval-episodes 0 --out run --overwrite")
    assert json.loads((run / "tfrl-result.json").read_text())["evaluation"] is None
    assert [file.read_text() for file in mine] == ["mine"] * 3 and saved_steps() == 16

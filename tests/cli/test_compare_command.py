"""`tfrl compare`, on runs whose results are known, and on real ones."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cli_envs import Match
from cli_support import MATCH, SMALL

import tfrl
from tfrl import migrations
from tfrl.cli import playing, run_groups, run_results
from tfrl.runners.episodes import Episode
from tfrl.storage import checkpoint
from tfrl.storage.paths import locate
from tfrl.training.evaluation import Evaluation
from tfrl.training.limits import Limit
from tfrl.training.reporting import LogFolder

LOW, HIGH = [10, 11, 12], [20, 21, 23]


@pytest.fixture(autouse=True)
def short_of_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def save(path, steps=100, counters=None, unsaved=(), **config):
    manifest = {"revision": migrations.REVISION, "algorithm": {"name": "PPO"}, "policy": {"name": "PPOPolicy"}}
    manifest["policy"]["built_in"] = True
    manifest["config"] = {"env": "Task-v0", "env_config": {}, "total_steps": 100, "lr": 0.1} | config
    manifest["config"] = {name: value for name, value in manifest["config"].items() if name not in unsaved}
    manifest["unsaved_fields"] = list(unsaved)
    manifest["counters"] = {"env_steps": steps, "callbacks": {"Autosave 0": {"flags": {}}}} | (counters or {})
    checkpoint.write(path, manifest, {"weights": np.array([steps])})


def write_runs(folder, returns, first_seed=0, limits=(), **settings):
    """A return of None is a run that did not finish."""
    for seed, value in enumerate(returns, first_seed):
        path = locate(f"{folder}/seed-{seed}/checkpoint")
        save(path, **{"seed": seed, "log_dir": str(path.parent)} | settings | ({"steps": 40} if value is None else {}))
        if value is not None:
            run_results.write_result(path, Evaluation([value - 1, value + 1], [1, 1], limits=list(limits)), None)


@pytest.fixture
def compare(cli):
    return lambda line, status=0: " ".join(cli(f"compare {line}", status).split())


def test_a_clear_gain_is_told_from_none_and_the_answer_repeats(compare):
    write_runs("runs/a", LOW)
    write_runs("runs/b", HIGH, lr=0.5)
    write_runs("runs/c", [5, 12, 22], lr=0.9)
    printed = compare("runs")
    assert "A 3 100 2 11.0 8." in printed and "10.0, 12.0 runs/a: PPO, lr=0.1" in printed
    assert "B - A: +10.3, 95% interval 7." in printed and "B is better." in printed
    assert "C - A: +2.0, 95% interval -" in printed and "cannot tell them apart" in printed
    assert "by chance" in printed and "bootstrap interval over seeds" in printed
    assert compare("runs runs/b") == printed
    assert "B - A: -10.3" in compare("runs/b runs/a") and "A is better" in compare("runs/b runs/a")


def test_two_seeds_are_too_few_however_far_apart(compare):
    write_runs("a", LOW)
    write_runs("b", [1000, 1001], lr=0.5)
    printed = compare("a b")
    assert "too few seeds to tell" in printed and "better" not in printed


@pytest.mark.parametrize("other", [{"env": "Other-v0"}, {"env_config": {"size": 3}}])
def test_groups_on_different_tasks_are_not_compared(compare, other):
    write_runs("a", LOW)
    write_runs("b", HIGH, **other)
    printed = compare("a b")
    assert printed.count("On ") == 2 and "are not compared" in printed and "B - A" not in printed


def test_an_unfinished_run_is_named_and_withholds_the_verdict(compare):
    write_runs("a", LOW)
    write_runs("b", [*HIGH, None], lr=0.5)
    printed = compare("a b")
    assert "b/seed-3 is unfinished, with 40 steps of 100. It is left out" in printed
    assert "No verdict" in printed and "better" not in printed
    assert "no finished run" in compare("b/seed-3", 1)


@pytest.fixture
def played(monkeypatch):
    """The arguments with which checkpoints were played. Each earns 30."""
    calls = []
    monkeypatch.setattr(playing, "play", lambda _, episodes, *more: calls.append(episodes) or Evaluation([30.0], [1]))
    return calls


def test_the_best_of_a_run_is_finished_only_if_that_run_is_or_if_it_is_named(compare, played):
    write_runs("a", LOW)
    write_runs("b", HIGH, lr=0.5)
    save("b/seed-3/best", 40, seed=3, lr=0.5)
    printed = compare("a b")
    assert "b/seed-3/best is the best so far" in printed and "No verdict" in printed and not played
    assert "A 1 40 1 30.0" in compare("b/seed-3/best")
    shutil.copy(Path("b/seed-0", run_results.RESULT), "b/seed-3")
    assert "B 4 " in (printed := compare("a b")) and "No verdict" not in printed


@pytest.mark.parametrize("has_logged", [False, True])
def test_a_run_without_a_checkpoint_withholds_the_verdict_on_its_own_group(compare, has_logged):
    for name, returns, lr in (("a", LOW, 0.1), ("b", HIGH, 0.5), ("c", HIGH, 0.9)):
        write_runs(f"runs/{name}", returns, lr=lr)
    log = LogFolder("runs/b/seed-3", "begun")
    log.start()
    if has_logged:
        log.write({"training_iteration": 1}, 1)
    log.close()
    for line in ("runs", "runs/a runs/b/seed-0 runs/b/seed-1 runs/b/seed-2 runs/b/seed-3 runs/c"):
        printed = compare(line)
        assert "No verdict" in printed and "B is better" not in printed and "C is better" in printed
        assert "runs/b/seed-3 is left out" in printed
    write_runs("runs/b", [22], first_seed=4, lr=0.5, counters={"run_id": "begun"})  # It saves apart from its logs.
    assert "B is better" in (printed := compare("runs")) and "left out" not in printed


def test_an_env_config_that_was_not_saved_must_be_given(compare, cli, played):
    write_runs("a", LOW, unsaved=["env_config", "policies"])
    for line in ("compare a", "compare a --env Task-v0", "evaluate a/seed-0", "record a/seed-0 --out data"):
        assert "could not hold its env_config" in cli(line, 1)
    printed = compare("a --env-config {}")  # What the runs hold was played with other settings.
    assert "A 3 100 1 30.0" in printed and "could not hold these settings: env_config, policies." in printed
    cli("evaluate a/seed-0 --env-config '{size: 5}'")
    assert [args.env_config for args in played] == [{}, {}, {}, {"size": 5}]


def test_a_run_that_lost_a_setting_is_no_seed_of_those_that_have_the_default(compare):
    write_runs("a", LOW, data={})
    write_runs("a", HIGH, first_seed=3, unsaved=["data"])
    assert "data=(not saved)" in (printed := compare("a")) and "B is better" in printed


def test_several_checkpoints_of_each_seed_are_one_group_of_the_latest(compare, played):
    for name in ("old", "new"):
        for seed in range(3):
            for steps in (100, 200):
                save(f"runs/{name}/seed-{seed}/step-{steps}", steps, seed=seed)
    assert "A 3 200" in (printed := compare("runs/old")) and "B - A" not in printed
    assert "A 3 200" in (printed := compare("runs")) and "B 3 200" in printed and "C - A" not in printed


@pytest.mark.slow
def test_consecutive_seeds_share_no_episode_in_training_or_evaluation(compare, cli, monkeypatch):
    seen, reset = [], Match.reset
    monkeypatch.setattr(Match, "reset", lambda env, seed=None, options=None: seen.append(seed) or reset(env, seed=seed))
    for seed in (0, 1):
        flags = SMALL.replace("--seed 0 --num-envs 1", f"--seed {seed} --num-envs 2")
        cli(f"train ppo {MATCH} {flags} --total-steps 32 --out runs/{seed}")
    assert len(set(seen) - {None}) == 2 * (2 + 10)
    seen.clear()
    compare(f"runs --env {MATCH} --episodes 9")
    assert len(played := set(seen) - {None}) == 2 * 10
    for seed in (0, 1):
        with tfrl.load(f"runs/{seed}/checkpoint", MATCH) as ppo:
            seen.clear()
            ppo.evaluate(9)
        assert len(own := set(seen) - {None}) == 10 and own < played


@pytest.mark.slow
def test_a_run_whose_env_config_holds_an_infinity_is_not_played_on_the_default_task(compare):
    with tfrl.PPO(MATCH, env_config={"at": np.inf}, compile="graph", num_envs=1) as ppo:
        ppo.save("run")
    assert "--env-config" in compare(f"run --env {MATCH}", 1)
    assert "Evaluating run" in compare(f"run --env {MATCH} --env-config '{{at: 99}}'")


def test_a_result_counts_only_for_the_checkpoint_that_it_is_of(compare):
    write_runs("a", LOW, steps=50)  # They stopped early.
    assert "A 3 50" in compare("a")
    save("a/seed-0/checkpoint", 60, seed=0)  # It was resumed, and interrupted.
    Path("a/seed-1", run_results.RESULT).write_text("{")
    printed = compare("a")
    assert "A 1 50" in printed and printed.count("is unfinished") == 2


@pytest.mark.parametrize(
    ("other", "but"),
    [
        ({"steps": 200, "total_steps": 200}, "it trained for longer"),
        ({"limits": [Limit("lost", 2.0, 1.0)]}, "it breaks its limits"),
    ],
)
def test_an_unfair_win_is_not_called_better(compare, other, but):
    write_runs("a", LOW)
    write_runs("b", HIGH, **other)
    assert f"B earns more, but {but}." in compare("a b")


def test_folders_with_the_same_settings_stay_apart_if_named_or_if_seeds_repeat(compare):
    write_runs("runs/old", LOW)
    write_runs("runs/new", HIGH, first_seed=3)
    assert "A 6 " in compare("runs") and "B is better" in compare("runs/old runs/new")
    assert "A 3 " in compare("runs/old/seed-0 runs/old/seed-1 runs/old/seed-2")
    write_runs("again/1", LOW)
    write_runs("again/2", HIGH)
    assert "B is better" in compare("again")


def test_copies_and_what_is_no_run_are_not_counted(compare):
    write_runs("a", LOW)
    shutil.copytree("a/seed-0", "a/zero-again")
    shutil.copytree("a/seed-1/checkpoint", "a/seed-1/best")
    write_runs("a/seed-2/earlier-1", [99], first_seed=7)
    checkpoint.write("a/data", {}, {}, checkpoint.DATA_SET)
    Path("a/begun").mkdir()
    Path("a/begun/metrics.jsonl").touch()
    printed = compare("a")
    assert "A 3 100 2 11.0" in printed and printed.count("left out") == 2
    assert "a/zero-again is left out: another run of A has its seed" in printed and "a/begun is left out" in printed


def test_among_several_agents_only_the_trained_policies_count(tmp_path):
    save(tmp_path / "checkpoint", counters={"policies": [{"id": "learner", "metrics": []}, {"id": "frozen"}]})
    episode = Episode(0.0, 1, True, agent_returns={0: 1.0, 1: -1.0}, policy_ids={0: "learner", 1: "frozen"})
    run_results.write_result(tmp_path / "checkpoint", Evaluation([0.0], [1], [episode]), None)
    assert run_results.SavedRun.read(tmp_path / "checkpoint").score.mean_return == 1


@pytest.mark.parametrize("root", ["ram", "gcs"], indirect=True)
def test_runs_may_be_remote(compare, root):
    write_runs(root / "a", LOW)
    write_runs(root / "b", HIGH, lr=0.5)
    assert f"{root}/b: PPO, lr=0.5" in compare(root)


@pytest.mark.parametrize(
    ("line", "cause"), [("absent", "does not exist"), (".", "no checkpoint in"), (". --env-config 3", "takes a dict")]
)
def test_a_mistake_is_named(compare, line, cause):
    assert cause in compare(line, 1)


@pytest.mark.medium
def test_runs_that_hold_their_evaluation_need_no_tensorflow(compare):
    write_runs("a", LOW)
    script = (
        "import sys; from tfrl.cli import main; assert not main(['compare', 'a']) and 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and " ".join(done.stdout.split()) == compare("a"), done.stderr


@pytest.mark.slow
def test_a_run_holds_the_evaluation_that_playing_it_again_gives(compare, cli, run):
    held = compare("run")
    assert "Evaluating" not in held + compare("run --episodes 10 --env CartPole-v1")
    assert len(json.loads((run / run_results.RESULT).read_text())["evaluation"]["returns"]) == 10
    assert "cut at 3 steps: " in (cut := compare("run --episodes 2 --max-episode-steps 3")) and "A 1 32 2 3.0" in cut
    (run / run_results.RESULT).unlink()
    assert compare("run") == f"{held} Evaluating run"


@pytest.mark.slow
def test_runs_from_python_and_from_other_tasks_are_played_on_one(compare, cli):
    cli(f"train ppo {MATCH} {SMALL} --total-steps 16 --eval-episodes 0 --env-config.at 99 --out runs/cli")
    for seed, steps in enumerate((16, 0)):
        with tfrl.PPO(MATCH, seed=seed, compile="graph", num_envs=1, rollout_fragment_length=16) as ppo:
            ppo.learn(steps, progress=False).save(f"runs/python-{seed}")
    printed = compare(f"runs --env {MATCH} --env-config {{}} --episodes 1")
    assert "B - A" in printed and "runs/python-1 is unfinished, with 0 steps fewer" in printed
    assert "It is counted" in compare(f"runs/python-0 runs/python-1 --env {MATCH} --episodes 1 --include-unfinished")


def test_the_checkpoints_of_earlier_releases_are_read():
    folder = Path(__file__).parents[1] / "checkpoints" / "format-1"
    runs = run_results.find_runs(folder)[0]
    assert len(runs) == sum("tfrl checkpoint" in file.read_text() for file in folder.rglob("manifest.json"))
    assert {"PPO", "DQN"} <= {run.algorithm for run in runs if run.steps and "gamma" in run.settings}
    assert all(group.label for group in run_groups.grouped([runs], include_unfinished=False))

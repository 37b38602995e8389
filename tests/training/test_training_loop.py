"""`train`, `learn` and `evaluate`, a user's algorithm, callbacks and logs."""

import io
import json
import sys

import numpy as np
import pytest
import tensorflow as tf
import tree
from probes import RAW, TINY, Counter, assert_identical, differ

import tfrl
from tfrl.callbacks import Callback, EarlyStopping, Evaluate, InfoMetrics


class Walk(tfrl.Algorithm):
    """Samples one episode in each iteration, and learns nothing."""

    policy_class = tfrl.VPGPolicy

    def training_step(self):
        self.env_runner_group.sample(num_episodes=1)


def walk(env=Counter, **fields):
    return Walk(env, model=TINY, compile="eager", seed=0, **fields)


def test_an_algorithm_of_ones_own():
    class MyAlgorithm(tfrl.Algorithm):
        def training_step(self):
            with self.metrics.log_time(("timers", "sample")):
                batch = self.env_runner_group.sample(num_episodes=10)
            result = self.policy.learn_on_batch(batch)
            self.metrics.aggregate([result["learner_stats"]], key="learners")
            self.env_runner_group.sync_weights()
            self.metrics.log_value("mine", self.env_steps, window=2)

    algorithm = MyAlgorithm(Counter, policy_class=tfrl.VPGPolicy, compile="eager")
    before = algorithm.policy.model.get_weights()
    results = [algorithm.train() for _ in range(3)]
    assert [result["mine"] for result in results] == [30, 45, 75]
    assert [result["learners"]["count"] for result in results] == [30, 30, 30]
    assert results[-1]["timers"]["sample"] > 0
    assert differ(algorithm.policy.model.get_weights(), before)
    with pytest.raises(tfrl.ConfigError, match="policy_class"):
        MyAlgorithm(Counter)


def test_ppo_reports_plain_numbers_and_follows_its_schedules():
    schedules = {name: [[0, 0.4], [32, 0.2]] for name in ("lr", "clip_param", "entropy_coeff")}
    sizes = {"num_envs": 2, "rollout_fragment_length": 4, "num_epochs": 2, "minibatch_size": 5}
    ppo = tfrl.PPO(Counter, model=TINY, compile="graph", **schedules, **sizes)
    ppo.train()
    result = ppo.train()
    assert {type(leaf) for leaf in tree.flatten(result)} <= {int, float}
    assert {"approx_kl", "clip_fraction", "vf_explained_var", "entropy", "vf_loss"} <= set(result["learners"])
    assert [result["learners"][name] for name in schedules] == pytest.approx([0.3] * 3)
    assert result["learners"]["num_updates"] == 4
    runners = result["env_runners"]
    assert (runners["episode_return_mean"], runners["num_env_steps_sampled_lifetime"]) == (3, 16)
    assert result["timers"]["sample"] > 0 and result["timers"]["learn"] > 0


@pytest.mark.medium
@pytest.mark.parametrize("compile", ["eager", "auto"])
def test_ppo_stops_its_epochs_early_on_kl(compile):
    sizes = {"num_envs": 2, "rollout_fragment_length": 8, "num_epochs": 10, "minibatch_size": 8}
    ppo = tfrl.PPO("CartPole-v1", model=TINY, lr=0.1, early_stop_kl=1e-5, compile=compile, seed=0, **sizes | RAW)
    assert ppo.train()["learners"]["num_updates"] == 2


@pytest.mark.parametrize("report", [True, False])
def test_vpg_reports_mean_weights_if_asked(report):
    vpg = tfrl.VPG(Counter, report_mean_weights=report, compile="eager")
    result = vpg.train()
    mean = np.concatenate([each.ravel() for each in vpg.policy.model.get_weights()]).mean()
    assert result.get("mean_weights") == (pytest.approx(mean) if report else None)
    assert result["env_runners"]["num_episodes"] == 10


def test_learn_takes_more_steps_or_goes_up_to_total_steps():
    algorithm = walk(total_steps=15)
    assert [algorithm.learn(steps, progress=False).env_steps for steps in (6, 0, 3, None, None, 3)] == [
        *(6, 6, 9, 15, 15, 18)
    ]
    with pytest.raises(tfrl.ConfigError, match="steps"):
        algorithm.learn(-1)


def test_the_window_of_episode_metrics_survives_iterations():
    algorithm = walk(Counter([1, 3, 8]), metrics_num_episodes_for_smoothing=2)
    assert [algorithm.train()["env_runners"]["episode_return_mean"] for _ in range(3)] == [1, 2, 5.5]


def test_evaluation_is_greedy_seeded_and_leaves_training_alone():
    algorithm = Walk("CartPole-v1", model=TINY, compile="graph", seed=0)
    state, result = algorithm.policy.get_state(), algorithm.evaluate(episodes=3, seed=1)
    assert result.returns == result.lengths and len(result.returns) == 3
    assert result.mean_return == pytest.approx(np.mean(result.returns))
    assert algorithm.evaluate(episodes=3, seed=1) == result
    assert algorithm.env_steps == 0
    assert_identical(algorithm.policy.get_state(), state)
    env = Counter([1])
    walk(env).evaluate(episodes=30)
    assert len(env.actions) == 30 and len(set(env.actions)) == 1


def test_closing_closes_what_it_made_and_only_that():
    made, given = [], Counter()
    with walk(lambda: made.append(Counter()) or made[-1], num_envs=2) as algorithm, walk(given) as other:
        algorithm.evaluate(1)
        other.evaluate(1)
    algorithm.close()
    assert all(env.closed for env in made) and not given.closed
    assert algorithm.policy.compute_single_action([0.0])[0] in (0, 1)
    with pytest.raises(tfrl.TfrlError, match="closed"):
        algorithm.train()


def test_a_failed_construction_closes_its_environments():
    made = []
    with pytest.raises(tfrl.UnsupportedSpaceError):
        tfrl.TD3(lambda: made.append(Counter()) or made[-1])
    assert made and all(env.closed for env in made)


def test_log_dir_gets_json_lines_tensorboard_events_and_checkpoints(tmp_path):
    with walk(log_dir=tmp_path, checkpoint_every=5) as algorithm:
        algorithm.learn(9, callbacks=[Evaluate(every=3, episodes=1)], progress=False)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["env_runners"]["num_env_steps_sampled_lifetime"] for line in lines] == [3, 6, 9]
    assert [line["evaluation"]["episode_return_mean"] for line in lines] == [3, 3, 3]
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.glob("events.*"))))
    points = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "training_iteration"]
    assert points == [(3, 1), (6, 2), (9, 3)]
    assert tfrl.load(tmp_path / "checkpoint", env=Counter).env_steps == 6


def test_json_lines_stay_valid_before_any_episode_has_ended(tmp_path):
    sizes = {"rollout_fragment_length": 2, "num_epochs": 1}
    with tfrl.PPO(Counter([9]), log_dir=tmp_path, model=TINY, compile="eager", **sizes) as ppo:
        ppo.learn(2)
    line = json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert line["env_runners"]["episode_return_mean"] is None


def test_progress_is_plain_lines_or_on_a_terminal_a_bar(capsys, monkeypatch):
    walk().learn(6, progress=False)
    assert capsys.readouterr() == ("", "")
    walk().learn(6)
    out, plain = capsys.readouterr()
    assert out == "" and "6/6" in plain and "\x1b" not in plain

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    walk().learn(6)
    assert "6/6" in terminal.getvalue() and "\x1b" in terminal.getvalue()


class Pay(Callback):
    """Sets the reward of a `Counter` that has one step, for each iteration in turn."""

    def __init__(self, env, rewards):
        self.env, self.rewards = env, iter(rewards)

    def on_train_result(self, algorithm, result):
        self.env.rewards = [next(self.rewards)]


def test_the_best_checkpoint_is_kept_through_a_resume(tmp_path):
    env, best = Counter([1]), tmp_path / "best"
    algorithm = walk(env)
    algorithm.learn(6, callbacks=[Pay(env, [9, 2, 9, 5, 9, 3]), Evaluate(2, 1, best_path=best)], progress=False)
    algorithm.save(tmp_path / "last")
    tfrl.load(tmp_path / "last", env=env).learn(2, callbacks=[Evaluate(2, 1, best_path=best)], progress=False)
    kept = tfrl.load(best, env=env)
    assert (kept.env_steps, kept.metrics.peek(("evaluation", "episode_return_mean"))) == (4, 5)


@pytest.mark.parametrize(
    ("callbacks", "steps"),
    [
        (lambda: [EarlyStopping(4)], 4),
        (lambda: [Evaluate(1, 1), EarlyStopping(4)], 3),
        (lambda: [EarlyStopping(patience=2)], 6),
        (lambda: [EarlyStopping(99)], 8),
    ],
)
def test_early_stopping(callbacks, steps):
    env = Counter([1])
    algorithm = walk(env, metrics_num_episodes_for_smoothing=1)
    algorithm.learn(8, callbacks=[Pay(env, [2, 3, 4, 1, 1, 1, 1, 1, 1]), *callbacks()], progress=False)
    assert algorithm.env_steps == steps
    assert algorithm.learn(1, progress=False).env_steps == steps + 1


class LogsSuccess(tfrl.callbacks.Callback):
    def on_train_result(self, algorithm, result):
        if algorithm.iteration >= 3:
            algorithm.metrics.log_value(("evaluation", "success"), 1.0)


def test_early_stopping_waits_for_an_evaluation_of_the_users_own():
    callbacks = [Evaluate(1, 1), LogsSuccess(), EarlyStopping(1, key=("evaluation", "success"))]
    assert walk(Counter([1])).learn(8, callbacks=callbacks, progress=False).env_steps == 3


def test_patience_does_not_wait_for_an_evaluate_that_no_longer_runs():
    algorithm = walk(Counter([1])).learn(1, callbacks=Evaluate(1, 1), progress=False)
    callbacks = [LogsSuccess(), EarlyStopping(patience=2, key=("evaluation", "success"))]
    assert algorithm.learn(20, callbacks=callbacks, progress=False).env_steps == 5


@pytest.mark.parametrize(("at_episode_end", "mean"), [(False, 2), (True, 3)])
def test_metrics_from_info(at_episode_end, mean):
    algorithm = walk(num_envs=2)
    algorithm.learn(6, callbacks=[InfoMetrics("step", at_episode_end=at_episode_end)], progress=False)
    assert algorithm.metrics.peek(("info", "step")) == mean


def test_a_callback_must_be_one():
    with pytest.raises(tfrl.ConfigError, match="Callback"):
        walk().learn(1, callbacks=[Evaluate])


def test_an_interrupted_sample_does_not_spoil_the_next():
    class Interrupting(Counter):
        def step(self, action):
            result = super().step(action)
            if len(self.actions) == 2:
                raise KeyboardInterrupt
            return result

    algorithm = walk(Interrupting())
    with pytest.raises(KeyboardInterrupt):
        algorithm.learn(3, progress=False)
    assert algorithm.env_runner_group.sample(num_steps=4)["obs"][:, 0].tolist() == [0, 1, 2, 0]

"""A resumed run is the same run: its weights, its replay, its callbacks, and all that a user's code keeps."""

import functools
import runpy
import shutil
import signal
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
from features import ALGORITHMS, LOGS, data_for, env_for, make
from probes import TINY, Counter, assert_identical

import tfrl
from tfrl.callbacks import Callback, EarlyStopping, Evaluate, Export, InfoMetrics
from tfrl.runners.collector import env_seed
from tfrl.storage import checkpoint
from tfrl.training.evaluation import Evaluation

QUICK = {"model": TINY, "seed": 0, "compile": "eager", "num_envs": 1, "rollout_fragment_length": 4, "num_epochs": 1}
RUNS = [
    ("VPG", {"masks"}),
    ("PPO", {"lstm", "re3"}),
    ("APPO", {"ids", "reward scaling"}),
    ("PPO", {"agents", "central critic"}),
    ("DQN", {"priorities", "n steps", "masks"}),
    ("DQN", {"agents", "n steps"}),
    ("DQN", {"lstm"}),
    ("SAC", {"data", "re3", "mixed precision"}),
    ("TD3", {"hindsight", "priorities"}),
    ("FlashSAC", {"constraints", "n steps"}),
    ("PPO", {"constraints"}),
    ("BC", {"lstm"}),
    ("IQL", set()),
    ("TD3BC", set()),
    ("CQL", {"masks"}),
]
BY_ID = [
    ("PPO", "tfrl/CartPole-v1", {"model": TINY, "num_envs": 2, "rollout_fragment_length": 8, "num_epochs": 1}),
    ("DDPG", "tfrl/Pendulum-v1", {"model": TINY, "learning_starts": 40, "min_sample_timesteps_per_reporting": 32}),
    ("LinTS", "tfrl/LinearBandit-v0", {"min_sample_timesteps_per_reporting": 16}),
]


class Tally(Callback):
    """A user's state, on which the run depends."""

    total = 0

    def on_train_result(self, algorithm, result):
        self.total += algorithm.env_steps
        algorithm.metrics.log_value("tally", self.total, window=2)

    def get_state(self):
        return {"total": self.total}

    def set_state(self, state):
        self.total = state["total"]


def reset_as_a_resume_does(algorithm):
    sampler = getattr(algorithm._trainers, "_sampler", algorithm.env_runner_group)
    sampler.collector.restart(env_seed(algorithm.config.seed, 0, algorithm.env_steps))


def comparable(state):
    """Without what tells two runs apart by design."""
    if isinstance(state, list):
        return list(map(comparable, state))
    if not isinstance(state, dict):
        return state
    own = {key: comparable(each) for key, each in state.items() if key not in ("run_id", "watched")}
    if "metrics" in own:
        own["metrics"] = {each["key"]: each for each in own["metrics"] if not is_a_time(each["key"])}
    return own


def is_a_time(key):
    return any("time" in part.removesuffix("_lifetime") or "latency" in part for part in key)


def check_resume(title, start, load, folder):
    """Stops one of two runs at a random step, and resumes it from its checkpoint."""
    rng = np.random.default_rng(zlib.crc32(title.encode()))

    def callbacks(name):
        evaluate = Evaluate(2, 1, best_path=folder / name, unit="iterations", max_episode_steps=5)
        return [evaluate, EarlyStopping(patience=10**6), InfoMetrics(), Tally()]

    unbroken, stopped = start(), start()
    is_offline = isinstance(unbroken, tfrl.OfflineAlgorithm)
    own, others = (
        [each for each in callbacks(name) if not (is_offline and type(each) is InfoMetrics)] for name in "ab"
    )
    first, second = rng.integers(*(5, 14) if is_offline else (25, 70), 2).tolist()
    unbroken.learn(first, callbacks=own, progress=False)
    stopped.learn(first, callbacks=others, progress=False).save(folder / "checkpoint")
    assert_identical(comparable(stopped.get_state()), comparable(unbroken.get_state()))  # The save moved nothing.

    reset_as_a_resume_does(unbroken)
    unbroken.learn(second, callbacks=own, progress=False)
    anew = [each for each in callbacks("b") if type(each) in map(type, own)]
    resumed = load(folder / "checkpoint").learn(second, callbacks=anew, progress=False)
    assert resumed.env_steps >= first + second
    assert_identical(comparable(resumed.get_state()), comparable(unbroken.get_state()))
    assert len({checkpoint.read_manifest(folder / name)["counters"]["env_steps"] for name in "ab"}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("title", "features"), RUNS, ids=[" ".join([title, *sorted(more)]) for title, more in RUNS])
def test_each_family_goes_on_as_if_it_had_not_stopped(title, features, tmp_path):
    data = {"data": data_for(title, features)} if ALGORITHMS[title][2] is LOGS else {}
    env = env_for(title, features)
    check_resume(
        f"{title} {sorted(features)}",
        lambda: make(title, features),
        lambda path: tfrl.load(path, env, **data),
        tmp_path,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env", "settings"), BY_ID, ids=[each[0] for each in BY_ID])
def test_so_do_tensor_environments_and_bandits(name, env, settings, tmp_path):
    check_resume(name, lambda: getattr(tfrl, name)(env, seed=0, compile="graph", **settings), tfrl.load, tmp_path)


@pytest.mark.slow
def test_the_league_of_the_example_keeps_its_pool(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "self_play.py"))
    old, new = example["League"](), example["League"]()
    policies = {"learner": {}, "random": {"policy_class": tfrl.RandomPolicy}}
    old.results.extend([1] * 400)
    unbroken = tfrl.PPO(
        "classic/tictactoe-v3",
        policies=policies,
        policy_mapping_fn=old.mapping,
        **QUICK | {"rollout_fragment_length": 20},
    )
    unbroken.learn(40, callbacks=old, progress=False).save(tmp_path)
    reset_as_a_resume_does(unbroken)
    resumed = tfrl.load(tmp_path, policy_mapping_fn=new.mapping)
    for run, league in ((unbroken, old), (resumed, new)):
        run.learn(60, callbacks=league, progress=False)
    assert new.pool == ["random", "copy_0"]
    assert_identical(comparable(resumed.get_state()), comparable(unbroken.get_state()))


class Scored(tfrl.PPO):
    """Evaluates at the scores that it is given, in turn."""

    def evaluate(self, *_, **__):
        return Evaluation([self.scores.pop(0)], [1])

    def play(self, scores, path):
        self.scores = list(scores)
        return self.learn(4 * len(scores), callbacks=Evaluate(4, best_path=path), progress=False)


def kept(path):
    return tfrl.load(path, Counter).metrics.peek(("evaluation", "episode_return_mean"))


def test_the_best_checkpoint_holds_its_own_score(tmp_path):
    best = tmp_path / "best"
    run = Scored(Counter, **QUICK).play([10], best)
    run.save(tmp_path / "last")
    run.play([100], best)
    resumed = tfrl.load(tmp_path / "last", Counter).play([20], best)
    assert kept(best) == resumed.metrics.peek(("evaluation", "best_return_mean")) == 100
    resumed.play([101, 50], best).play([30], tmp_path / "elsewhere")
    assert (kept(best), kept(tmp_path / "elsewhere")) == (101, 30)
    Scored(Counter, **QUICK).play([-5], best)  # A new run, perhaps of another task, replaces it as `save` would.
    assert kept(best) == -5


def test_two_evaluations_each_keep_their_own_interval(tmp_path):
    run = Scored(Counter, **QUICK)
    run.scores = [1, 9, 2]
    run.learn(8, callbacks=[Evaluate(4), Evaluate(8, best_path=tmp_path)], progress=False)
    assert (run.scores, kept(tmp_path)) == ([], 2)


def config_with(*callbacks):
    return tfrl.PPOConfig().environment(Counter).training(**QUICK).callbacks(list(callbacks))


def test_the_built_in_callbacks_of_a_config_return_with_their_settings_and_state(tmp_path):
    stopping = EarlyStopping(patience=16, key=("env_runners", "episode_len_mean"), minimize=True)
    config = config_with(stopping, InfoMetrics("a", "b", window=3)).evaluation(
        evaluation_interval=2, evaluation_duration=1
    )
    assert config.build().learn(99, progress=False).env_steps == 20
    run = config.build()  # It has the same `stopping`, which has run out of patience.
    for _ in range(3):
        run.learn(4, progress=False).save(tmp_path)
        run = tfrl.load(tmp_path, Counter)
    assert run.learn(99, progress=False).env_steps == 20
    assert run.metrics.peek(("evaluation", "env_steps")) == 16
    assert vars(run.running_callbacks[2]) == vars(config.all_callbacks[2])
    assert tfrl.load(tmp_path, Counter, callbacks=[]).running_callbacks == []


def test_a_users_callbacks_are_asked_for(tmp_path):
    config_with(Tally, InfoMetrics()).build().learn(8, progress=False).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match=r"Tally.*callbacks=\["):
        tfrl.load(tmp_path, Counter)
    with pytest.raises(tfrl.CheckpointError, match="Tally"):
        tfrl.load(tmp_path, Counter, callbacks=InfoMetrics())
    assert [
        each.keys for each in tfrl.load(tmp_path, Counter, callbacks=[InfoMetrics("a"), Tally]).running_callbacks[1:]
    ] == [("a",)]
    resumed = tfrl.load(tmp_path, Counter, callbacks=(tally := Tally()))
    resumed.train()
    assert (tally.total, list(map(type, resumed.running_callbacks))) == (4 + 8 + 12, [Tally, InfoMetrics])


def test_patience_starts_anew_for_another_metric(tmp_path):
    tfrl.PPO(Counter, **QUICK).learn(12, callbacks=EarlyStopping(99), progress=False).save(tmp_path)
    stopping = EarlyStopping(patience=8, key=("training_iteration",), minimize=True)
    assert tfrl.load(tmp_path, Counter).learn(99, callbacks=stopping, progress=False).env_steps == 24


class Holding(tfrl.PPO):
    class trainer_class(tfrl.Trainer):
        def __init__(self, *args):
            super().__init__(*args)
            self.seen = tfrl.ReplayBuffer(9)

    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.judge = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])


def test_so_are_a_trainers_buffers_and_keras_objects_and_the_rules_for_replay_hold(tmp_path):
    run = Holding(Counter, **QUICK)
    run.trainer.seen.add({"rewards": np.ones(2)})
    run.save(tmp_path)
    resumed = tfrl.load(tmp_path, Counter)
    assert_identical([len(resumed.trainer.seen), resumed.judge.get_weights()], [2, run.judge.get_weights()])
    with pytest.raises(tfrl.CheckpointError, match="clip_rewards.*2 rows"):
        tfrl.load(tmp_path, Counter, clip_rewards=True)
    assert not len(tfrl.load(tmp_path, Counter, clip_rewards=True, keep_replay=False).trainer.seen)
    run.later = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])
    run.save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="'later'.*__init__"):
        tfrl.load(tmp_path, Counter)


class Shelves(tfrl.PPO):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.by_task, self.pair = {7: tfrl.ReplayBuffer(9)}, (None, tfrl.ReplayBuffer(9))


def test_buffers_in_lists_and_dicts_are_saved_unasked(tmp_path):
    run = Shelves(Counter, **QUICK)
    run.by_task[7].add({"rewards": np.ones(2)}), run.pair[1].add({"rewards": np.ones(3)})
    run.save(tmp_path)
    resumed = tfrl.load(tmp_path, Counter)
    assert (len(resumed.by_task[7]), len(resumed.pair[1])) == (2, 3)
    run.by_task[8] = tfrl.ReplayBuffer(9)
    run.save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="by_task/8"):
        tfrl.load(tmp_path, Counter)


@pytest.mark.parametrize("title", ["IQL", "DQN"])
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_the_step_unless_it_comes_twice(title, presses, monkeypatch, request):
    # A shell's background job starts with Ctrl-C ignored.
    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    run = make(title, set(), compile="eager")
    learn, finished = run.policy.learn_on_batch, []

    def interrupted(*args, **settings):
        result = learn(*args, **settings)
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        finished.append(True)
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.policy, "learn_on_batch", interrupted)
        run.learn(999, progress=False)
    assert (len(finished), signal.getsignal(signal.SIGINT)) == (2 - presses, signal.default_int_handler)
    assert run.env_steps == int(run.policy.timestep) > 0
    run.learn(24, progress=False)
    updates = int(run.policy.parts.learner.num_updates)
    assert run.metrics.peek(("learners", "num_updates_lifetime")) == updates
    assert run.env_steps == int(run.policy.timestep) == updates * (1 if title == "IQL" else 12)


@pytest.mark.parametrize("evaluates", [False, True])
def test_on_another_task_the_earlier_returns_do_not_count(evaluates, tmp_path):
    def callbacks():
        return [*[Evaluate(8, 1, best_path=tmp_path / "best")] * evaluates, EarlyStopping(10, patience=12)]

    ppo = tfrl.PPO(Counter, env_config={"rewards": [5.0]}, **QUICK).learn(99, callbacks=callbacks(), progress=False)
    ppo.save(tmp_path / "run")
    same = tfrl.load(tmp_path / "run", Counter, lr=0.1).learn(99, callbacks=callbacks(), progress=False)
    assert same.env_steps == ppo.env_steps + 4
    other = tfrl.load(tmp_path / "run", Counter, env_config={"rewards": [1.0]})
    other.learn(99, callbacks=callbacks(), progress=False)
    assert other.env_steps == ppo.env_steps + 4 + 12  # Its first return, and then its patience.
    assert other.metrics.peek(("env_runners", "episode_return_max")) == 3
    if evaluates:
        assert other.metrics.peek(("evaluation", "best_return_mean")) == 3
        assert tfrl.load_policy(tmp_path / "best").config.env_config == {"rewards": [1.0]}


@pytest.mark.medium
def test_a_resumed_export_keeps_its_latest_version_in_a_folder_that_was_emptied(tmp_path):
    folder = tmp_path / "models"
    tfrl.PPO(Counter, **QUICK).learn(4, callbacks=Export(folder, 4, keep=1), progress=False).save(tmp_path / "run")
    shutil.rmtree(folder)
    tfrl.load(tmp_path / "run", Counter).learn(4, callbacks=Export(folder, 4, keep=1), progress=False)
    assert (folder / "1" / "saved_model.pb").exists()


def test_another_class_of_environment_starts_the_scores_anew(tmp_path):
    class Poorer(Counter):
        def __init__(self):
            super().__init__(rewards=[0.25])

    def callbacks():
        return [Evaluate(8, 1, best_path=tmp_path / "best"), EarlyStopping(1)]

    tfrl.PPO(Counter, **QUICK).learn(99, callbacks=callbacks(), progress=False).save(tmp_path / "run")
    assert tfrl.load(tmp_path / "run", Counter).learn(24, callbacks=callbacks(), progress=False).env_steps == 12
    other = tfrl.load(tmp_path / "run", Poorer).learn(24, callbacks=callbacks(), progress=False)
    assert (other.env_steps, other.metrics.peek(("evaluation", "best_return_mean"))) == (32, 0.75)


def test_patience_waits_for_a_second_evaluation():
    callbacks = [Evaluate(16, 1), EarlyStopping(patience=1)]
    assert tfrl.PPO(Counter, **QUICK).learn(99, callbacks=callbacks, progress=False).env_steps == 32


def test_a_key_to_stop_on_may_be_named_as_in_history_and_must_exist():
    stopping = EarlyStopping(1, key="env_runners/episode_len_mean")
    assert tfrl.PPO(Counter, **QUICK).learn(99, callbacks=stopping, progress=False).env_steps == 4
    misspelt = [Evaluate(8, 1), EarlyStopping(1, key=("evaluation", "return_mean"))]
    with pytest.raises(KeyError, match="Did you mean 'evaluation/"):
        tfrl.PPO(Counter, **QUICK).learn(99, callbacks=misspelt, progress=False)

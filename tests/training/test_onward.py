"""From data to learning online: a replay that starts full, and a network that starts as a clone."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from logged import counting
from probes import TINY, TINY_LSTM, Counter, Cue, assert_identical, box

import tfrl
from tfrl import Dataset

QUICK = {"model": TINY, "compile": "eager", "seed": 0, "learning_starts": 0, "train_batch_size": 4}
BOXED = functools.partial(Counter, action_space=box(1))


@pytest.mark.medium
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DQN", {"prioritized_replay": True, "exploration_config": {"type": "RE3", "embeds_dim": 2, "k_nn": 1}}),
        ("DDPG", {"normalize_observations": True, "normalize_rewards": True}),
        ("TD3", {}),
        ("SAC", {}),
    ],
)
def test_replay_starts_with_the_data_and_new_rows_join_it(name, settings):
    data, env = Dataset(counting([3, 3], "TC")), Counter if name == "DQN" else BOXED
    algorithm = getattr(tfrl, name)(env, data=data, n_step=2, gamma=0.5, **QUICK | settings)
    rows = algorithm.replay.rows()
    assert (rows["obs"][:, 0].tolist(), algorithm.env_steps) == ([0, 1, 2, 100, 101], 0)
    assert (rows["rewards"].tolist(), rows["discounts"].tolist()) == ([2, 3.5, 3, 2, 2], [0.25, 0.25, 0.5, 0.25, 0.5])
    assert algorithm.learn(4, progress=False).metrics.peek(("learners", "num_updates_lifetime")) > 0
    assert len(algorithm.replay) > 5


@pytest.mark.parametrize("is_file", [False, True])
def test_a_resumed_run_has_the_data_once_and_needs_it_no_more(is_file, tmp_path):
    data = Dataset(counting([3]))
    data.save(tmp_path / "data")
    tfrl.DQN(Counter, data=tmp_path / "data" if is_file else data, **QUICK).save(tmp_path / "saved")
    (tmp_path / "data").rename(tmp_path / "moved")
    for again, size in (({}, 3), ({"data": tmp_path / "moved"}, 3), ({"data": Dataset(counting([2]))}, 5)):
        assert len(tfrl.load(tmp_path / "saved", Counter, **again).replay) == size


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_unset_capacity_grows_to_hold_the_data_and_a_set_one_is_refused(is_streamed, tmp_path):
    class SmallConfig(tfrl.DQNConfig):
        replay_capacity: int = 4

    rows = counting([3, 3])
    data = Dataset(tf.data.Dataset.from_tensor_slices(rows) if is_streamed else rows)
    with pytest.raises(tfrl.ConfigError, match="6 transitions, but replay_capacity is set to 4"):
        tfrl.DQN(Counter, data=data, replay_capacity=4, **QUICK)
    dqn = tfrl.DQN(Counter, config=SmallConfig(), data=data, **QUICK).learn(4, progress=False)
    dqn.save(tmp_path)
    for each in (dqn, tfrl.load(tmp_path, Counter)):
        assert (each.config.replay_capacity, each.replay.rows()["obs"][:6].tolist()) == (10, rows["obs"].tolist())


@pytest.mark.slow
def test_more_rows_than_the_default_capacity_are_all_kept():
    assert len(tfrl.DQN(Counter, data=Dataset(counting([1] * 100_500)), **QUICK).replay) == 100_500


def test_an_lstm_refuses_rows_that_are_out_of_order():
    data = Dataset({name: column[::-1] for name, column in counting([9], "-", new_obs=True).items()})
    for kind in (tfrl.DQN, tfrl.BC):
        with pytest.raises(tfrl.DataError, match="An LSTM needs rows in time order"):
            kind(Counter, data=data, model=TINY_LSTM)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("PPO", {"normalize_observations": True}), ("PPO", {"model": TINY_LSTM}), ("SAC", {}), ("TD3", {})],
)
def test_a_student_starts_as_the_clone(name, settings):
    env, cues = functools.partial(Cue, action_space=box(1)), np.resize([-1.0, 1.0, 1.0], (90, 1))
    data = Dataset(counting([1] * 90) | {"obs": cues, "actions": cues / 2})
    student = getattr(tfrl, name)(env, **{"model": TINY, "compile": "graph", "seed": 0} | settings)
    assert student.evaluate(8).mean_return < 0.95
    bc = tfrl.BC.into(student, data, lr=[[0, 0.02], [200, 1e-3]], train_batch_size=16).learn(200, progress=False)
    assert student.evaluate(8).mean_return == pytest.approx(bc.evaluate(8, 1).mean_return, abs=0.01)
    assert (student.evaluate(8).mean_return > 0.99, student.env_steps) == (True, 0)
    if name != "PPO":
        assert_identical(student.policy.target_model.get_weights(), student.policy.model.get_weights())

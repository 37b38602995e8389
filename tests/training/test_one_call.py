"""An off-policy step makes one call into TensorFlow or shares one, and nothing else about it shows that."""

import collections

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from probes import TINY, Counter, Cue, assert_identical, box

import tfrl
from tfrl.callbacks import Callback
from tfrl.policy.policy import parts_of
from tfrl.replay.buffer import ReplayBuffer

pytestmark = pytest.mark.slow

SETTINGS = {
    "model": TINY,
    "seed": 0,
    "learning_starts": 6,
    "train_batch_size": 4,
    "replay_capacity": 200,
    "lr": [[0, 0.01], [50, 0.001]],
    "min_sample_timesteps_per_reporting": 20,
}
SAC = SETTINGS | {"exploration_config": {"random_timesteps": 9}}
# Some of its steps earn no update, and some two.
DQN = SETTINGS | {"training_intensity": 0.9, "target_network_update_freq": 8, "prioritized_replay": True}
DQN |= {"exploration_config": {"epsilon": [[0, 1.0], [40, 0.2]]}}


def continuous():
    return Cue(2, box(1))


def outcome(algorithm):
    counts = {name: value for name, value in algorithm.metrics.peek("env_runners").items() if "lifetime" in name}
    return algorithm.policy.get_state(), dict(algorithm.replay.rows()), counts


def counting_calls(monkeypatch):
    calls = collections.Counter()
    for name in ("StatefulPartitionedCall", "ReadVariableOp", "AssignAddVariableOp"):
        op = getattr(tf.raw_ops, name)
        monkeypatch.setattr(tf.raw_ops, name, lambda op=op, name=name, **given: calls.update([name]) or op(**given))
    return calls


def test_a_step_makes_one_call(monkeypatch):
    sac = tfrl.SAC(continuous, **SAC, prioritized_replay=True)
    sac.train()
    calls = counting_calls(monkeypatch)
    sac.train()
    assert calls.pop("StatefulPartitionedCall") == 20
    assert calls.total() < 15  # At the start and the end of the iteration.


def test_steps_whose_draws_can_be_foreseen_share_calls(monkeypatch):
    sac = tfrl.SAC(continuous, **SAC | {"min_sample_timesteps_per_reporting": 100})
    sac.train()
    calls = counting_calls(monkeypatch)
    assert sac.train()["learners"]["num_updates"] == 100
    assert 100 / 16 <= calls.pop("StatefulPartitionedCall") < 25
    assert calls.total() < 15


class Listening(Callback):
    def __init__(self):
        self.times = []

    def on_episode_end(self, algorithm, episode):
        self.times.append((int(algorithm.policy.timestep), algorithm.env_steps))


class ListeningToAll(Listening):
    on_sample = Listening.on_episode_end


# Each sample of four steps earns two updates.
STEADY_DQN = DQN | {"prioritized_replay": False, "num_envs": 2, "rollout_fragment_length": 2}
STEADY_DQN |= {"train_batch_size": 1, "training_intensity": 0.5}
RUNS = {
    "SAC": ("SAC", continuous, SAC),
    "TD3 in a replay that wraps": ("TD3", continuous, SAC | {"replay_capacity": 23}),
    "DDPG, whose noise has a state": ("DDPG", continuous, SAC | {"train_batch_size": 1}),
    "DQN": ("DQN", lambda: Cue(2), DQN),
    "DQN at a steady rate": ("DQN", lambda: Cue(2), STEADY_DQN),
}


@pytest.mark.parametrize(("kind", "env", "settings"), RUNS.values(), ids=RUNS)
def test_a_run_is_the_same_however_it_is_driven_or_watched(kind, env, settings):
    def make():
        return getattr(tfrl, kind)(env, **settings)

    plain, by_hand, in_pieces = make().learn(60, progress=False), make(), make()
    while by_hand.env_steps < 60:
        by_hand.training_step()
        assert int(by_hand.policy.timestep) == by_hand.env_steps
    for steps in (4, 28, 28):
        in_pieces.learn(steps, progress=False).evaluate(1)
    others = [by_hand, in_pieces]
    for callback in (Listening(), ListeningToAll()):
        others.append(make().learn(60, callbacks=callback, progress=False))
        assert callback.times and all(clock == steps for clock, steps in callback.times)
    for other in others:
        assert_identical(outcome(other), outcome(plain))


def test_a_vector_environment_whose_resets_take_a_step_is_not_foreseen():
    envs = [gymnasium.vector.SyncVectorEnv([lambda: Cue(2), lambda: Cue(4)]) for _ in range(2)]
    plain, by_hand = (tfrl.DQN(env, **STEADY_DQN) for env in envs)
    plain.learn(100, progress=False)
    while by_hand.env_steps < 100:
        by_hand.training_step()
    assert_identical(outcome(by_hand), outcome(plain))


def test_it_learns_and_reports_as_learn_on_batch_does():
    class ThroughPolicy(tfrl.TD3Policy):
        def learn_on_batch(self, batch, **settings):
            return super().learn_on_batch(batch, **settings)

    quick, slow = (tfrl.TD3(continuous, policy_class=each, **SAC) for each in (tfrl.TD3Policy, ThroughPolicy))
    for _ in range(2):
        ours, theirs = quick.train(), slow.train()
        for key in ("learners", "env_runners"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-5)
            assert all(type(each) is type(theirs[key][name]) for name, each in ours[key].items())
    for name, value in slow.policy.get_state().items():
        np.testing.assert_allclose(quick.policy.get_state()[name], value, atol=1e-4, err_msg=name)


def test_a_replay_of_ones_own_may_give_more_rows_than_were_asked_for():
    class Doubling(ReplayBuffer):
        def sample(self, num_rows, beta=0.0):
            return super().sample(2 * num_rows, beta)

    sac = tfrl.SAC(continuous, **SAC)
    sac.replay = Doubling(200, seed=0)
    assert sac.train()["learners"]["num_updates"] == 2 * (20 - 6)
    assert int(sac.policy.timestep) == sac.env_steps == 20


def test_weights_that_a_subclass_sets_between_steps_are_acted_with():
    class Steering(tfrl.DQN):
        def training_step(self):
            super().training_step()
            *others, bias = self.policy.model.get_weights()
            self.policy.model.set_weights([*others, 1e3 * np.eye(len(bias))[self.env_steps % 2]])

    settings = SETTINGS | {"rollout_fragment_length": 1, "dueling": False, "exploration_config": {"type": "Greedy"}}
    Steering(env := Counter(), **settings).train()
    assert env.actions[1:] == [step % 2 for step in range(1, 20)]


def test_a_step_that_fails_leaves_the_clock_and_the_seeds_where_they_belong(monkeypatch):
    sac = tfrl.SAC(continuous, **SAC).learn(20, progress=False)
    sample = sac.replay.sample
    monkeypatch.setattr(sac.replay, "sample", lambda *args: sample(*args) if sac.env_steps < 25 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sac.train()
    assert int(sac.policy.timestep) == sac.policy.get_state()["acting_seeds"][1] == sac.env_steps == 25


class Failing(gymnasium.Wrapper):
    """Its step of that number raises."""

    def __init__(self, number):
        super().__init__(continuous())
        self.left = number

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt
        return super().step(action)


def test_updates_that_were_made_for_steps_that_never_came_are_paid_for_by_later_ones(tmp_path):
    env, surpluses = Failing(50), []
    sac = tfrl.SAC(env, **SAC | {"train_batch_size": 1})
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            sac.learn(100, progress=False)
        assert int(sac.policy.timestep) == sac.env_steps == len(sac.replay)
        surpluses.append(int(parts_of(sac.policy).learner.num_updates) - (sac.env_steps - 6))
        env.left = 27
    assert min(surpluses) >= 0 < max(surpluses) < 16
    sac.save(tmp_path / "saved")
    env.left = -1
    for each in (sac, tfrl.load(tmp_path / "saved", env=continuous())):
        each.learn(20, progress=False)
        assert each.metrics.peek(("learners", "num_updates_lifetime")) == int(each.policy.timestep) - 6
        assert int(each.policy.timestep) == each.env_steps


def after_a_shared_call(monkeypatch, algorithm, act):
    """Has `act` run once, just as a call for several steps returns."""
    learner = parts_of(algorithm.policy).learner
    learn, waiting = learner.count_and_learn_in_turns, [act]

    def watched(steps, *others):
        found = learn(steps, *others)
        if len(steps) > 3 and waiting:
            waiting.pop()()
        return found

    monkeypatch.setattr(learner, "count_and_learn_in_turns", watched)


def test_a_run_that_is_stopped_during_a_shared_call_goes_on_as_if_it_had_not_been(monkeypatch):
    plain, stopped = (tfrl.SAC(continuous, **SAC | {"train_batch_size": 1}) for _ in range(2))
    after_a_shared_call(monkeypatch, stopped, stopped.stop)
    steps = stopped.learn(60, progress=False).env_steps
    assert stopped.metrics.peek(("learners", "num_updates_lifetime")) == steps - 6 < 50
    assert_identical(outcome(stopped.learn(60 - steps, progress=False)), outcome(plain.learn(60, progress=False)))


def test_ctrl_c_during_a_shared_call_leaves_the_counts_right(monkeypatch):
    sac = tfrl.SAC(continuous, **SAC | {"train_batch_size": 1})
    after_a_shared_call(monkeypatch, sac, lambda: Failing(1).step(None))
    with pytest.raises(KeyboardInterrupt):
        sac.learn(60, progress=False)
    assert int(sac.policy.timestep) == sac.env_steps
    assert sac.learn(20, progress=False).metrics.peek(("learners", "num_updates_lifetime")) == sac.env_steps - 6


def test_an_update_that_fails_early_is_reported_once_its_step_has_come():
    def loss(policy, model, dist_class, batch):
        return tf.reduce_mean(model(batch["obs"])) / tf.cast(policy.timestep != 50, tf.float32)

    settings = SETTINGS | {"rollout_fragment_length": 1, "train_batch_size": 1, "training_intensity": 1}
    dqn = tfrl.DQN(Counter(), policy_class=tfrl.DQNPolicy.with_updates(loss_fn=loss), **settings)
    with pytest.raises(tfrl.NonFiniteError):
        dqn.learn(100, progress=False)
    assert 50 <= dqn.env_steps == int(dqn.policy.timestep) <= 60
    dqn.learn(20, progress=False)
    assert dqn.metrics.peek(("learners", "num_updates_lifetime")) == dqn.env_steps - 6


class Spoiling(Callback):
    def on_sample(self, algorithm, fragment):
        fragment["actions"][:] = 7


@pytest.mark.parametrize("way", ["added", "added before a resume", "changed by a callback"])
def test_rows_that_are_not_the_runners_own_are_still_checked(way, tmp_path):
    dqn = tfrl.DQN("CartPole-v1", **SETTINGS).learn(20, progress=False)
    if way.startswith("added"):
        dqn.replay.add(dqn.replay.rows() | {"actions": np.full(20, 7)})
    if way.endswith("resume"):
        dqn.save(tmp_path / "saved")
        dqn = tfrl.load(tmp_path / "saved")
    with pytest.raises(tfrl.DataError, match="actions has 7"):
        dqn.learn(40, callbacks=[Spoiling()] * way.endswith("callback"), progress=False)


def test_a_reward_that_postprocessing_spoils_is_named():
    def spoil(policy, fragment):
        return fragment | {"rewards": fragment["rewards"] / tf.cast(policy.timestep < 20, tf.float32)}

    policy_class = tfrl.DQNPolicy.with_updates(postprocess_fn=spoil)
    dqn = tfrl.DQN(Counter(), policy_class=policy_class, **SETTINGS)
    with pytest.raises(tfrl.DataError, match="rewards has inf"):
        dqn.learn(200, progress=False)

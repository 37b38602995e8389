"""The off-policy step, however it is driven, and with parts of a user's own."""

import numpy as np
import pytest
import tensorflow as tf
from probes import TINY, Counter, Cue, assert_identical, box

import tfrl
from tfrl.callbacks import Callback
from tfrl.replay.buffer import ReplayBuffer

pytestmark = pytest.mark.medium

SETTINGS = {
    "model": TINY,
    "seed": 0,
    "learning_starts": 6,
    "rollout_fragment_length": 1,
    "compile": "graph",
    "train_batch_size": 4,
    "replay_capacity": 200,
    "lr": [[0, 0.01], [50, 0.001]],
    "min_sample_timesteps_per_reporting": 20,
}
SAC = SETTINGS | {"exploration_config": {"random_timesteps": 9}}
# Some of its steps earn no update, and some two.
DQN = SETTINGS | {"training_intensity": 0.9, "target_network_update_freq": 8, "prioritized_replay": True}
DQN["rollout_fragment_length"] = 4
DQN |= {"exploration_config": {"epsilon": [[0, 1.0], [40, 0.2]]}}


def continuous():
    return Cue(2, box(1))


def outcome(algorithm):
    counts = {name: value for name, value in algorithm.metrics.peek("env_runners").items() if "lifetime" in name}
    return algorithm.policy.get_state(), dict(algorithm.replay.rows()), counts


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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("compile", ["graph", "auto"])
def test_short_runs_share_the_usual_trace_and_make_the_same_updates(compile):
    traces = []

    def counted(policy, batch):
        traces.append(policy)
        return {}

    policy_class = tfrl.DQNPolicy.with_updates("Counted", stats_fn=counted)
    settings = DQN | {"policy_class": policy_class, "training_intensity": 3.5, "compile": compile}  # 3 or 4 updates.
    shared, apart = (tfrl.DQN("CartPole-v1", **settings) for _ in range(2))
    apart.policy.parts.learner.usual_run = None
    traces.clear()
    results = [each.train()["learners"] for each in (shared, apart)]
    assert [traces.count(each.policy) for each in (shared, apart)] == [1, 3]
    assert results[0] == pytest.approx(results[1], rel=1e-4)
    np.testing.assert_allclose(shared.replay.probabilities(), apart.replay.probabilities(), rtol=1e-4)
    for name, array in shared.policy.get_state().items():
        np.testing.assert_allclose(array, apart.policy.get_state()[name], atol=1e-5, err_msg=name)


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

    settings = SETTINGS | {"dueling": False, "exploration_config": {"type": "Greedy"}}
    Steering(env := Counter(), **settings).train()
    assert env.actions[1:] == [step % 2 for step in range(1, 20)]


def test_a_step_that_fails_leaves_the_clock_and_the_seeds_where_they_belong(monkeypatch):
    sac = tfrl.SAC(continuous, **SAC).learn(20, progress=False)
    sample = sac.replay.sample
    monkeypatch.setattr(sac.replay, "sample", lambda *args: sample(*args) if sac.env_steps < 25 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sac.train()
    assert int(sac.policy.timestep) == sac.policy.get_state()["acting_seeds"][1] == sac.env_steps == 25


class Spoiling(Callback):
    def on_sample(self, algorithm, fragment):
        fragment["actions"][:] = 7


@pytest.mark.parametrize("way", ["added", "added before a resume", "changed by a callback"])
def test_rows_that_are_not_the_runners_own_are_still_checked(way, tmp_path):
    dqn = tfrl.DQN("CartPole-v1", **SETTINGS).learn(20, progress=False)
    if way.startswith("added"):
        dqn.replay.add(dqn.replay.rows() | {"actions": np.full(len(dqn.replay), 7)})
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
    with pytest.raises(tfrl.DataError, match="rewards has (inf|nan)"):
        dqn.learn(200, progress=False)
    assert np.isfinite(dqn.replay.rows()["rewards"]).all()


@pytest.mark.parametrize(
    ("settings", "steps"), [({}, 42), ({"num_envs": 4}, 44), ({"rollout_fragment_length": 32}, 64)]
)
def test_learn_overshoots_only_by_a_fragment_that_somebody_chose(settings, steps, tmp_path):
    tfrl.DQN("CartPole-v1", model=TINY, compile="eager", **settings).save(tmp_path)
    assert tfrl.load(tmp_path).learn(42, progress=False).env_steps == steps


class Newest:
    """A replay from nothing: it always draws its newest row."""

    def __init__(self):
        self.row, self.count = None, 0

    def __len__(self):
        return self.count

    can_sample = property(__len__)

    def add(self, rows):
        self.row, self.count = tfrl.SampleBatch(rows).rows(slice(-1, None)), self.count + len(rows["rewards"])

    def sample(self, num_rows, beta=0.0):
        return self.row.rows(np.zeros(num_rows, int))

    def get_state(self):
        return {**self.row, "count": np.array([self.count])}

    def set_state(self, state):
        self.row = tfrl.SampleBatch({name: array[:] for name, array in state.items()})
        (self.count,) = self.row.pop("count")


class Scripted(tfrl.Collector):
    """One-step episodes that pay the action, which takes turns."""

    def collect(self, num_steps):
        obs, actions, yes = (
            np.ones((num_steps, 1, 1), np.float32),
            np.arange(num_steps)[:, None] % 2,
            np.ones((num_steps, 1), bool),
        )
        fragment = {"obs": obs, "new_obs": obs, "actions": actions, "rewards": actions.astype(np.float32)}
        return tfrl.Rollout(fragment | {"terminateds": yes, "truncateds": ~yes, "loss_mask": yes})


def test_a_replay_and_a_collector_of_ones_own_learn_and_resume(tmp_path):
    class OwnTrainer(tfrl.OffPolicyTrainer):
        def build_replay(self):
            return Newest()

        def build_collector(self):
            return Scripted()

    class Own(tfrl.DQN):
        trainer_class = OwnTrainer

    settings = SETTINGS | {"rollout_fragment_length": 2, "lr": 0.02, "training_intensity": 4, "gamma": 0.0}
    Own(env := Counter(), **settings).learn(200, progress=False).save(tmp_path)
    resumed = tfrl.load(tmp_path, Counter(), lr=0.01).learn(2, progress=False)
    assert (env.actions, len(resumed.replay), resumed.env_steps) == ([], 202, 202)
    assert resumed.policy.scores([[1.0]])[0, 1] == pytest.approx(1, abs=0.02)


def dqn_with(collector=None, replay=None, name="DQNWithParts"):
    class Parts(tfrl.OffPolicyTrainer):
        def build_collector(self):
            return collector() if collector else super().build_collector()

        def build_replay(self):
            return replay() if replay else super().build_replay()

    return type(name, (tfrl.DQN,), {"trainer_class": Parts})


def test_the_rows_of_an_unknown_replay_are_never_taken_for_up_to_date(tmp_path):
    class Headed(Newest):
        def get_state(self):
            return super().get_state() | {"header": np.zeros(1)}

    kind = dqn_with(Scripted, Headed, "HeadedDQN")
    kind(Cue, **SETTINGS | {"n_step": 1}).learn(10, progress=False).save(tmp_path)
    assert len(tfrl.load(tmp_path, Cue, lr=0.5).replay) == 10
    for change in ({"gamma": 0.5}, {"clip_rewards": 0.1}):
        with pytest.raises(tfrl.CheckpointError, match=f"rows in a Headed.*{next(iter(change))}"):
            tfrl.load(tmp_path, Cue, **change)


def test_a_replay_that_was_only_assigned_is_named_on_loading(tmp_path):
    dqn = tfrl.DQN(Cue, **SETTINGS)
    dqn.replay = Newest()
    dqn.learn(10, progress=False).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="is a Newest.*build_replay"):
        tfrl.load(tmp_path, Cue)


def test_a_collector_may_use_any_keys_in_its_state(tmp_path):
    class Counting(Scripted):
        def get_state(self):
            return {"env_steps": 7, "iteration": 99}

        def set_state(self, state):
            self.state = state

    kind = dqn_with(Counting, name="CountingDQN")
    live = kind(Cue, **SETTINGS).learn(10, progress=False)
    live.save(tmp_path)
    resumed = tfrl.load(tmp_path, Cue)
    assert (resumed.env_steps, resumed.iteration) == (10, live.iteration)
    assert resumed.env_runner_group.collector.state == {"env_steps": 7, "iteration": 99}


def test_no_row_joins_two_sources():
    class Alternating(Scripted):
        source = 0

        def collect(self, num_steps):
            self.source = 1 - self.source
            fragment = super().collect(num_steps).fragment
            obs = fragment["obs"] * self.source
            endless = {"obs": obs, "new_obs": obs, "terminateds": fragment["truncateds"]}
            return tfrl.Rollout(fragment | endless, source=self.source)

    settings = SETTINGS | {"n_step": 3, "rollout_fragment_length": 4}
    rows = dqn_with(Alternating)(Cue, **settings).learn(24, progress=False).replay.rows()
    assert len(rows["obs"]) == 22
    assert_identical(rows["obs"], rows["new_obs"])


def test_parts_that_give_too_little_are_named():
    class Bare(Scripted):
        def collect(self, num_steps):
            return super().collect(num_steps).fragment

    with pytest.raises(tfrl.ConfigError, match="Bare must give a tfrl.Rollout"):
        dqn_with(Bare)(Cue, **SETTINGS).train()
    with pytest.raises(tfrl.ConfigError, match="row_ids from Newest"):
        dqn_with(Scripted, Newest)(Cue, **SETTINGS | {"prioritized_replay": True}).train()

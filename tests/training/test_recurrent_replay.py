"""Recurrent models off-policy: losses against acting step by step, burn-in, and the other features."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW, TINY, TINY_LSTM, AnySpaces, Counter, Cue, assert_identical, box, differ

import tfrl
from tfrl import nests
from tfrl.config import resolve
from tfrl.models import history

pytestmark = pytest.mark.medium

SMALL = {"model": TINY_LSTM, "seed": 0, "compile": "eager", "min_sample_timesteps_per_reporting": 0, "gamma": 0.9}
SMALL |= {"replay_capacity": 200, "rollout_fragment_length": 11, "train_batch_size": 16, "training_intensity": 2}
SMALL |= {"n_step": 1} | RAW
MASKED = spaces.Dict({"x": box(2), "action_mask": spaces.MultiBinary(3)})


def shake(model, seed):
    rng = np.random.default_rng(seed)
    model.set_weights([rng.normal(0, 0.5, each.shape) for each in model.get_weights()])


def stepwise(model, codec, observations, state=None):
    """The outputs [steps, K] of acting on raw observations one by one."""
    state, outputs = [part[None] for part in state or model.get_initial_state()], []
    for obs in observations:
        out = model.forward_inference(
            codec.encode_step(nests.map_leaves(lambda leaf: tf.constant(leaf[None]), obs), state)
        )
        state = out["state_out"]
        outputs.append(out["action_dist_inputs"][0])
    return np.array(outputs)


def at(nest, *index):
    return nests.map_leaves(lambda leaf: leaf[index], nest)


@pytest.mark.parametrize(("n_step", "burn_in"), [(1, 0), (3, 2), (6, 5)])
def test_dqns_loss_is_that_of_acting_through_each_sequence(n_step, burn_in):
    class Long(AnySpaces):
        def reset(self, **arguments):
            first = super().reset(**arguments)
            self.left += 5
            return first

    settings = {"n_step": n_step, "burn_in": burn_in, "huber_threshold": None, "prioritized_replay": True}
    dqn = tfrl.DQN(lambda: Long(MASKED, spaces.Discrete(3)), **SMALL | settings).learn(33, progress=False)
    policy, codec = dqn.policy, dqn.policy.codec
    shake(policy.model, 1)  # So stored states are stale, and the two networks burn in differently.
    shake(policy.target_model, 2)
    batch, squares, priorities = dqn.replay.sample(4 * 7), [], []
    batch["weights"] = np.arange(1, 8, dtype=np.float32)[:, None].repeat(4, 1)
    stored = dqn.replay.rows()
    for each in map(batch.rows, range(7)):
        start, burnt, real = each["row_ids"][0], int(each.get("burn_in_steps", 0)), np.flatnonzero(each["loss_mask"])
        ahead = (real + each["steps_summed"][real]).max()
        seen = [
            at(stored["obs"], row) for row in range(start - burnt, start + 1)
        ]  # One environment: rows are in order.
        seen += [at(stored["new_obs"], row) for row in range(start, start + ahead)]
        online, target = (
            stepwise(m, codec, seen, each["state_in"])[burnt:] for m in (policy.model, policy.target_model)
        )
        later = real + each["steps_summed"][real]
        best = np.where(each["new_obs"]["action_mask"][real], online[later], -np.inf).argmax(1)
        future = each["discounts"][real] * ~each["terminateds"][real] * target[later, best]
        errors = online[real, each["actions"][real]] - each["rewards"][real] - future
        squares += list(each["weights"][real] * errors**2 / 2)
        priorities.append(0.9 * abs(errors).max() + 0.1 * abs(errors).mean())
    assert not batch["loss_mask"].all() and (not burn_in or len(set(batch["burn_in_steps"])) > 1)
    result = policy.learn_on_batch(batch)
    np.testing.assert_allclose(result["td_error"], priorities, rtol=1e-4)
    assert result["learner_stats"]["total_loss"] == pytest.approx(np.mean(squares), rel=1e-4)
    assert result["learner_stats"]["count"] == len(squares)


class Tally(tfrl.RLModule):
    """A user's recurrent model: its state is the sum of a weight for each step so far, and so are its outputs."""

    def __init__(self):
        super().__init__()
        self.table = self.add_weight(shape=(12,), initializer="ones")

    def get_initial_state(self):
        return [np.zeros(1, np.float32)]

    def forward_train(self, batch):
        terms, state = tf.gather(self.table, tf.cast(batch["obs"], tf.int32)), batch["state_in"][0]
        sums = state + terms if terms.shape.rank == 2 else state[:, None] + tf.cumsum(terms, 1)
        return {
            "action_dist_inputs": tf.concat([sums] * 2, -1),
            "state_out": [sums if terms.shape.rank == 2 else sums[:, -1]],
        }


def test_burn_in_gives_a_fresh_state_and_no_gradient_and_spares_the_first_steps():
    policy_class = tfrl.DQNPolicy.with_updates(make_model=lambda *_: Tally())
    settings = {"policy_class": policy_class, "model": {"max_seq_len": 4}, "burn_in": 3, "gamma": 0.0}
    dqn = tfrl.DQN(Counter([11], rewards=[0.0]), **SMALL | settings).learn(11, progress=False)
    dqn.policy.model.table.assign(np.full(12, 10.0))
    batch = dqn.replay.sample(200)
    for start, steps, state in ((0, [0, 1, 2, 3], 0), (4, [4, 5, 6, 7], 1 + 30), (8, [8, 9, 10], 5 + 30)):
        one = batch.rows(np.flatnonzero(batch["obs"][:, 0, 0] == start)[:1])
        gradients, result = dqn.policy.compute_gradients(one)
        assert np.flatnonzero(gradients[0]).tolist() == steps
        assert result["learner_stats"]["q_mean"] == pytest.approx(state + 10 * (len(steps) + 1) / 2)


@pytest.mark.parametrize(("name", "action_space"), [("TD3", box(2)), ("SAC", spaces.Discrete(3))])
def test_burnt_in_actors_and_critics_see_what_they_would_from_the_episodes_start(name, action_space):
    algorithm = getattr(tfrl, name)(Counter([11], action_space=action_space), **SMALL | {"n_step": 2, "burn_in": 3})
    model, parts = algorithm.policy.model, algorithm.policy.parts
    shake(model, 0)
    drawn = algorithm.learn(11, progress=False).replay.sample(40)
    batch = parts.learner._whole_batch(nests.map_leaves(tf.constant, parts.learner.layout.checked(drawn)))
    episode = tfrl.SampleBatch(obs=tf.range(12.0)[None, :, None], loss_mask=tf.ones([1, 12], bool))
    episode["state_in"] = [tf.constant(part[None]) for part in model.get_initial_state()]

    def outputs(seen, shape):
        actions = tf.ones([*shape, 2]) if name == "TD3" else None
        return [model(seen).numpy(), *model.q_values(seen, actions)]

    whole = outputs(history(episode, "obs"), (1, 12))
    for column in ("obs", "new_obs"):
        for found, expected in zip(outputs(history(batch, column), (10, 4)), whole, strict=True):
            steps = drawn[column][drawn["loss_mask"], 0].astype(int)
            np.testing.assert_allclose(np.array(found)[drawn["loss_mask"]], np.array(expected)[0, steps], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "action_space", "settings"),
    [
        ("DQN", spaces.Discrete(3), {"compile": "auto", "exploration_config": {"type": "RE3", "memory_size": 9}}),
        ("DQN", spaces.MultiDiscrete([2, 3]), {"compile": "xla", "training_intensity": 0.75}),
        ("TD3", box(2), {}),
        ("SAC", box(2), {}),
        ("SAC", spaces.Discrete(3), {}),
    ],
)
def test_every_weight_learns_beside_the_other_features(name, action_space, settings):
    parts = {"x": box(2), "image": box(36, 36, 1, low=0, high=255, dtype=np.uint8)} if not settings else {"x": box(2)}
    parts |= {"action_mask": spaces.MultiBinary(3)} if isinstance(action_space, spaces.Discrete) else {}
    more = {"num_envs": 2, "n_step": 2, "prioritized_replay": True, "learning_starts": 0, "training_intensity": 1.5}
    more |= {"normalize_observations": True, "normalize_rewards": True}
    more["model"] = TINY_LSTM | ({} if settings else {"conv_filters": [[4, 9, 9]], "post_fcnet_hiddens": [8]})
    algorithm = getattr(tfrl, name)(lambda: AnySpaces(spaces.Dict(parts), action_space), **SMALL | more | settings)
    before = algorithm.policy.model.get_weights()
    assert algorithm.train()["learners"]["num_updates"] == 22 * algorithm.config.training_intensity // 16
    assert all(map(differ, before, algorithm.policy.model.get_weights()))
    assert len(set(algorithm.replay.probabilities())) > 2


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_padding_moves_no_loss(name):
    algorithm = getattr(tfrl, name)(Counter([3], action_space=box(1)), **SMALL).learn(11, progress=False)
    policy, batch, found = algorithm.policy, algorithm.replay.sample(8), []
    for value in (0, 900):
        for column in ("obs", "rewards"):
            batch[column][:, 3] = value
        state = policy.get_state()
        found.append(policy.compute_gradients(batch))
        policy.set_state(state)
    assert_identical(*found)


def test_resuming_keeps_sequences_and_refuses_another_cut(tmp_path):
    env = functools.partial(Counter, [30])
    dqn = tfrl.DQN(env, **SMALL).learn(11, progress=False)
    dqn.save(tmp_path)
    resumed = tfrl.load(tmp_path, env, gamma=0.5, n_step=2, burn_in=1)
    assert (len(dqn.replay), len(resumed.replay)) == (8, 11)
    batch = resumed.replay.sample(200)
    last = batch.rows(np.flatnonzero(batch["obs"][:, 0, 0] == 8)[0])
    assert last["rewards"].tolist() == [1.5, 1.5, 1, 1] and last["burn_in_obs"].tolist() == [[7]]
    assert len(resumed.learn(11, progress=False).replay) == 19
    for change in ({"burn_in": 2}, {"model": {"max_seq_len": 5}}):
        with pytest.raises(tfrl.CheckpointError, match="rows in replay.*(burn_in|max_seq_len)"):
            tfrl.load(tmp_path, env, **change)


def test_steps_that_replay_missed_are_not_bridged():
    dqn = tfrl.DQN(Counter([40]), **SMALL).learn(11, progress=False)
    dqn.env_runner_group.sample(num_steps=2)
    batch = dqn.learn(11, progress=False).replay.sample(400)
    # Steps 13 to 16 have no stored state, and only serve those after them.
    assert set(batch["obs"][:, 0, 0]) == {0, 4, 8, 17}
    np.testing.assert_array_equal(batch["new_obs"], batch["obs"] + 1)
    np.testing.assert_array_equal(batch["state_in"][0].any(1), batch["obs"][:, 0, 0] > 0)


def test_an_lstm_changes_only_the_defaults_that_nobody_chose():
    class MineConfig(tfrl.DQNConfig):
        n_step: int = 1

    def settled(kind=tfrl.DQNConfig, **fields):
        config = resolve(kind(**{"model": {"use_lstm": True}} | fields))
        return config.train_batch_size, config.training_intensity, config.n_step

    assert (settled(), settled(model={})) == ((512, 64, 5), (128, 32, 3))
    assert settled(train_batch_size=64, n_step=1) == (64, 32, 1) and settled(MineConfig) == (512, 64, 1)


def test_a_sequence_gives_what_its_steps_give_and_the_first_step_sees_no_change():
    policy = tfrl.DQNPolicy(box(2), spaces.Discrete(3), {"model": TINY_LSTM, "seed": 0})
    model, obs = policy.model, np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    shake(model, 0)
    whole = model.forward_train({"obs": tf.constant(obs[None])})["action_dist_inputs"][0]
    np.testing.assert_allclose(whole, stepwise(model, policy.codec, obs), atol=1e-5)
    state = [*model.get_initial_state()[:2], np.append(obs[0], np.float32(1))]  # As if it had seen the same before.
    np.testing.assert_allclose(whole[:1], stepwise(model, policy.codec, obs[:1], state), atol=1e-5)


def test_logged_episodes_get_the_states_that_acting_would_have_had():
    env = functools.partial(Counter, [11])
    live = tfrl.DQN(env, **SMALL).learn(22, progress=False)
    logged = tfrl.DQN(env, data=tfrl.Dataset.record(live.policy, env, steps=22), **SMALL)
    first, second = live.replay.sample(40), logged.replay.sample(40)
    assert_identical(first["obs"], second["obs"])
    np.testing.assert_allclose(np.hstack(first["state_in"]), np.hstack(second["state_in"]), atol=1e-6)
    assert first["state_in"][0].any() and len(logged.learn(11, progress=False).replay) == 33


def test_a_policy_alone_learns_from_trajectories_and_not_from_drawn_rows():
    dqn = tfrl.DQN(Counter([6]), **SMALL, double_q=False)
    rows, policy = dqn.env_runner_group.sample(num_episodes=1), dqn.policy
    values = stepwise(policy.model, policy.codec, np.arange(7, dtype=np.float32)[:, None])
    expected = values[np.arange(6), rows["actions"]] - 1 - 0.9 * values[1:].max(1) * ~rows["terminateds"]
    np.testing.assert_allclose(policy.compute_td_error(rows), expected, atol=1e-5)
    assert policy.learn_on_batch(rows)["learner_stats"]["count"] == 6
    replay = tfrl.ReplayBuffer(9)
    replay.add(rows)
    with pytest.raises(tfrl.DataError, match="consecutive steps"):
        policy.learn_on_batch(replay.sample(20))


@pytest.mark.parametrize("settings", [{"burn_in": 10**12}, {"model": TINY_LSTM | {"max_seq_len": 10**12}}], ids=str)
def test_sequences_that_cannot_fit_are_refused(settings):
    with pytest.raises(tfrl.ConfigError, match="max_seq_len=.* with burn_in="):
        tfrl.DQN(Counter, **SMALL | settings)


@pytest.mark.parametrize("settings", [{"burn_in": 2}, {"model": TINY | {"max_seq_len": 3}}], ids=str)
def test_settings_of_memory_warn_without_it(settings):
    with pytest.warns(UserWarning, match="(burn_in|max_seq_len) has no effect"):
        tfrl.DQNPolicy(box(1), spaces.Discrete(2), {"model": TINY} | settings)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "action_space"), [("DQN", spaces.Discrete(3)), ("SAC", box(1))])
def test_an_export_and_a_keras_file_carry_the_state(name, action_space, tmp_path):
    policy = getattr(tfrl, f"{name}Policy")(box(1), action_space, {"model": TINY_LSTM, "seed": 0})
    shake(policy.model, 0)
    policy.export_model(tmp_path / "served")
    served, state, obs = tf.saved_model.load(str(tmp_path / "served")), None, np.float32([[0.5]])
    carried = served.signatures["initial_state"](batch_size=tf.constant(1))
    for _ in range(3):
        if name == "DQN":
            scores = served.signatures["scores"](obs=obs, **carried)["scores"]
            np.testing.assert_allclose(scores, policy.scores(obs, state), atol=1e-5)
        actions, state, _ = policy.compute_actions(obs, state, explore=False)
        out = served.signatures["serving_default"](obs=obs, **carried)
        carried = {f"state_in_{index}": out[f"state_out_{index}"] for index in range(len(state))}
        np.testing.assert_allclose(out["actions"], actions, atol=1e-5)
        np.testing.assert_allclose(np.hstack(list(carried.values())), np.hstack(state), atol=1e-5)
    policy.model.save(tmp_path / "model.keras")
    models = policy.model, keras.models.load_model(tmp_path / "model.keras")
    assert_identical(*(stepwise(model, policy.codec, [obs[0]] * 2) for model in models))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "action_space"), [("DQN", spaces.Discrete(2)), ("TD3", box(1))])
def test_a_cue_is_remembered(name, action_space):
    settings = {"model": {"use_lstm": True, "fcnet_hiddens": [16], "lstm_cell_size": 8, "max_seq_len": 3}, "lr": 0.01}
    settings |= {"actor_lr": 0.002} if name == "TD3" else {}
    settings |= {"train_batch_size": 96, "training_intensity": 24, "num_envs": 4, "rollout_fragment_length": 6}
    algorithm = getattr(tfrl, name)(lambda: Cue(2, action_space), learning_starts=200, seed=0, **settings)
    assert algorithm.learn(2000, progress=False).evaluate(20).mean_return > 0.93  # Without memory: 0.5 and 0.75.

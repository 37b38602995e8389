"""RE3 on a policy alone, against a slow NumPy reference."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW

import tfrl
from tfrl.errors import ConfigError, DataError
from tfrl.exploration import EpsilonGreedy, update_beta
from tfrl.training.off_policy_config import OffPolicyConfig

PLANE = spaces.Box(-np.inf, np.inf, (2,))
SMALL = {"type": "RE3", "embeds_dim": 4, "k_nn": 1, "beta": 0.5}


def make_policy(replays=False, space=PLANE, config=None, runner_index=None, **re3):
    """A policy whose `td_error` is the reward that its loss saw."""

    def loss_fn(policy, model, dist_class, batch):
        return tfrl.Loss(tf.reduce_mean(model(batch["actions"][:, None]) * batch["rewards"]), {}, batch["rewards"])

    def make_model(*_):
        return keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])

    cls = tfrl.build_tf_policy(
        "Probe",
        get_default_config=OffPolicyConfig if replays else None,
        make_model=make_model,
        action_distribution_fn=lambda policy, model, batch: policy.distribution(tf.zeros([1, 2])),
        loss_fn=loss_fn,
    )
    config = {"seed": 0, "compile": "eager", "exploration_config": SMALL | re3, **(config or {})}
    return cls(space, spaces.Discrete(2), config, runner_index=runner_index)


def steps(obs, **columns):
    count = len(tf.nest.flatten(obs)[0])
    return tfrl.SampleBatch(obs=obs, actions=np.zeros(count, int), rewards=np.ones(count), **columns)


def scattered(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)


def on_a_line(*positions, **columns):
    """Steps whose embeddings are given, and lie at `positions`."""
    return steps(np.zeros((len(positions), 2)), obs_embeds=np.outer(positions, [1.0, 0, 0, 0]), **columns)


def pick(batch, rows):
    return tfrl.SampleBatch(batch).rows(np.asarray(rows))


def re3_state(policy):
    return {name: value for name, value in policy.get_state().items() if name.startswith("re3/")}


def formula(distances, earlier=(), beta=0.5):
    return beta * np.log1p(np.asarray(distances) / np.std([*earlier, *distances]))


def embed(obs, **settings):
    return make_policy(True, **settings).postprocess_trajectory(steps(obs))["obs_embeds"]


# On-policy.


@pytest.mark.parametrize(("k", "distances"), [(1, [1, 1, 2]), (2, [3, 2, 3]), (9, [3, 2, 3])])
def test_the_bonus_follows_the_distance(k, distances):
    out = make_policy(k_nn=k).postprocess_trajectory(on_a_line(0, 1, 3))
    np.testing.assert_allclose(out["intrinsic_rewards"], formula(distances), rtol=1e-6)
    np.testing.assert_allclose(out["rewards"], 1 + formula(distances), rtol=1e-6)


@pytest.mark.parametrize("size", [0, 7, 500])
def test_a_stream_of_any_batch_sizes(size):
    """A memory of 7 wraps, and some batches overfill it."""
    policy = make_policy(k_nn=2, memory_size=size)
    encoder = {name: value for name, value in re3_state(policy).items() if "encoder" in name}
    past, pooled = np.zeros((0, 4)), []
    for seed, count in enumerate([3, 5, 4, 20, 3, 6]):
        out = policy.postprocess_trajectory(steps(scattered(count, seed)))
        embeds = out["obs_embeds"].astype(float)
        points = np.concatenate([embeds, past[max(len(past) - size, 0) :]])
        distances = np.sort(np.linalg.norm(embeds[:, None] - points, axis=-1))[:, 2]
        np.testing.assert_allclose(out["intrinsic_rewards"], formula(distances, pooled), rtol=1e-4)
        past, pooled = np.concatenate([past, embeds]), [*pooled, *distances]
    state = re3_state(policy)
    found = [state[f"re3/distances/{name}"] for name in ("count", "mean", "variance")]
    np.testing.assert_allclose(found, [41, np.mean(pooled), np.var(pooled)], rtol=1e-5)
    assert encoder and all(np.array_equal(state[name], value) for name, value in encoder.items())


def test_too_few_points_and_equal_distances_give_finite_rewards():
    policy = make_policy(k_nn=5)
    assert policy.postprocess_trajectory(on_a_line(4))["intrinsic_rewards"].tolist() == [0]
    assert re3_state(policy)["re3/distances/count"] == 0
    assert policy.postprocess_trajectory(on_a_line(4, 4))["intrinsic_rewards"].tolist() == [0, 0]
    pair = make_policy().postprocess_trajectory(on_a_line(0, 2))["intrinsic_rewards"]
    np.testing.assert_allclose(pair, 0.5 * np.log(1001), rtol=1e-5)


def test_padding_is_no_neighbour_and_is_not_remembered():
    policy, mask = make_policy(), np.array([True, False, True, True, False])
    out = policy.postprocess_trajectory(on_a_line(0, 0.1, 1, 3, 10, loss_mask=mask))
    np.testing.assert_allclose(out["intrinsic_rewards"][mask], formula([1, 1, 2]), rtol=1e-6)
    assert not out["intrinsic_rewards"][~mask].any()
    later = policy.postprocess_trajectory(on_a_line(10))
    np.testing.assert_allclose(later["intrinsic_rewards"], formula([7], [1, 1, 2]), rtol=1e-6)


def test_postprocessing_twice_pays_once():
    policy = make_policy()
    once = policy.postprocess_trajectory(on_a_line(0, 1, 3))
    np.testing.assert_allclose(policy.postprocess_trajectory(once)["rewards"], once["rewards"], rtol=1e-6)
    np.testing.assert_array_equal(policy.learn_on_batch(once)["td_error"], once["rewards"])


def test_the_bonus_joins_the_reward_before_advantages():
    config = RAW | {"compile": "eager", "gamma": 0.9, "lambda_": 1.0, "exploration_config": SMALL}
    policy = tfrl.PPOPolicy(PLANE, spaces.Discrete(2), config)
    batch = on_a_line(0, 1, 3, new_obs=np.zeros((3, 2)), terminateds=[False, False, True])
    first, second, third = 1 + formula([1, 1, 2])
    expected = [first + 0.9 * second + 0.81 * third, second + 0.9 * third, third]
    np.testing.assert_allclose(policy.postprocess_trajectory(batch)["value_targets"], expected, rtol=1e-5)


# Off-policy.


@pytest.mark.medium
@pytest.mark.parametrize(
    ("size", "mode", "distances"),
    [(10, "xla", [1, 2, 1, 1]), (0, "eager", [3, 3, 3, 3])],
)
def test_a_replayed_row_is_not_its_own_neighbour(size, mode, distances):
    policy = make_policy(True, memory_size=size, config={"compile": mode})
    stored = policy.postprocess_trajectory(on_a_line(0, 1, 3, 10))
    assert stored["rewards"].tolist() == [1, 1, 1, 1]
    seen = policy.learn_on_batch(pick(stored, [0, 2, 0, 0]))["td_error"]
    expected = formula(distances) if size else np.full(4, 0.5 * np.log(1001))
    np.testing.assert_allclose(seen, 1 + expected, rtol=1e-5)


def test_novelty_fades_as_a_state_is_visited_again():
    policy = make_policy(True)
    stored = policy.postprocess_trajectory(on_a_line(0, 1, 3))
    policy.postprocess_trajectory(on_a_line(3))
    np.testing.assert_allclose(policy.learn_on_batch(stored)["td_error"], 1 + formula([1, 1, 0]), rtol=1e-6)


def test_a_row_that_has_left_the_memory_keeps_its_true_neighbours():
    policy = make_policy(True, memory_size=2)
    stored = policy.postprocess_trajectory(on_a_line(0, 1, 3, 7))
    seen = policy.learn_on_batch(pick(stored, [0, 3]))["td_error"]
    np.testing.assert_allclose(seen, 1 + formula([3, 4]), rtol=1e-6)


@pytest.mark.medium
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_rows_that_were_never_postprocessed_here_fill_the_memory(mode):
    """As in Ape-X: rows come with `row_ids`, without embeddings, and more than once."""
    policy, obs = make_policy(True, config={"compile": mode}), scattered(6)
    rows, embeds = steps(obs, row_ids=2**40 + np.arange(6)), embed(obs).astype(float)
    gaps = np.linalg.norm(embeds[:, None] - embeds, axis=-1) + np.diag(np.full(6, np.inf))
    met, pooled = set(), []
    for drawn in ([0, 1, 1, 2], [2, 2, 3, 0], [5, 5, 5, 5], [5, 0, 3, 4]):
        met.update(drawn)
        distances = gaps[drawn][:, sorted(met)].min(1)
        seen = policy.learn_on_batch(pick(rows, drawn))["td_error"]
        np.testing.assert_allclose(seen, 1 + formula(distances, pooled), rtol=1e-4)
        pooled += [*distances]
        assert re3_state(policy)["re3/memory/num_added"] == len(met)


def test_errors_and_gradients_see_the_bonus_and_move_nothing():
    policy, rows = make_policy(True), steps(scattered(5), row_ids=np.arange(5))
    before = re3_state(policy)
    errors = policy.compute_td_error(rows)
    policy.compute_gradients(rows)
    np.testing.assert_equal(re3_state(policy), before)
    assert errors.min() > 1
    np.testing.assert_array_equal(policy.learn_on_batch(rows)["td_error"], errors)


def test_a_runner_holds_nothing_and_pays_nothing():
    runner, learner = make_policy(True, runner_index=0), make_policy(True)
    runner.set_weights(learner.get_weights())
    assert re3_state(learner) and not re3_state(runner)
    out = runner.postprocess_trajectory(steps(scattered(3)))
    assert "obs_embeds" not in out and runner.compute_td_error(out).tolist() == [1, 1, 1]


# The encoder.


def test_embeddings_ignore_the_normaliser():
    policy, obs = make_policy(config={"normalize_observations": True}), scattered(4)
    before = policy.postprocess_trajectory(steps(obs))["obs_embeds"]
    policy.set_state(policy.get_state() | {"obs_moments/0/mean": np.full(2, 100.0)})
    np.testing.assert_array_equal(policy.postprocess_trajectory(steps(obs))["obs_embeds"], before)
    assert len(np.unique(before, axis=0)) == 4


def test_the_unit_of_a_bounded_observation_does_not_matter():
    shares = np.random.default_rng(0).uniform(size=(5, 2))
    low, size = np.array([0, 1e9]), np.array([0.01, 50])
    wide = embed(low + size * shares, space=spaces.Box(low, low + size, dtype=np.float64))
    np.testing.assert_allclose(wide, embed(shares, space=spaces.Box(0, 1, (2,))), atol=1e-5)


def test_the_seed_decides_the_encoder():
    obs = scattered(3)
    np.testing.assert_array_equal(embed(obs), embed(obs))
    assert not np.allclose(embed(obs), embed(obs, config={"seed": 1}))


def test_the_encoder_has_the_policys_layers_unless_told_otherwise():
    def kernels(**re3):
        policy = make_policy(config={"model": {"fcnet_hiddens": [7, 9]}}, **re3)
        return [each.shape for name, each in re3_state(policy).items() if "encoder" in name and each.ndim == 2]

    assert kernels() == [(2, 7), (7, 9), (9, 4)]
    assert kernels(encoder_net_config={"fcnet_hiddens": [3]}, embeds_dim=6) == [(2, 3), (3, 6)]


def test_every_part_of_a_nest_counts_except_the_mask():
    parts = {"picture": spaces.Box(0, 255, (3, 7, 7), np.uint8), "cell": spaces.Discrete(3, start=-1)}
    space = spaces.Dict(parts | {"action_mask": spaces.MultiBinary(2)})
    obs = {"picture": np.zeros((4, 3, 7, 7), np.uint8), "cell": np.full(4, -1), "action_mask": np.ones((4, 2))}
    obs["picture"][1], obs["cell"][2], obs["action_mask"][3, 1] = 200, 1, 0
    embeds = embed(obs, space=space)
    assert (np.linalg.norm(embeds - embeds[0], axis=1) > 1e-4).tolist() == [False, True, True, False]


# Settings.


def auto_beta(seen):
    largest = np.abs(seen).max()
    return max(abs(np.mean(seen)) - np.std(seen), 0.005 * largest) if largest else 0.005


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("unit", [1e-3, 1, 100])
@pytest.mark.parametrize(
    ("batches", "last"),
    [
        ([[-1, -1, -1, -1], [-1, -1, -1, -1]], 1),  # A cost at each step.
        ([[0, 0, 0, 0], [0, 0, 0.5, 0], [0, 0, 0, 0], [0, 1, 0, 0]], 0.005),  # A rare prize.
        ([[-1, -1, -1, -1], [-1, -1, 100, -1]], 0.5),
        ([[0, 0, -1, 0]], 0.005),  # A rare loss is no steady cost.
    ],
)
def test_an_automatic_beta_follows_the_rewards_in_any_unit(batches, last, unit, replays):
    policy, seen, distances = make_policy(replays, beta="auto", memory_size=0), [], []
    for rewards in unit * np.array(batches):
        batch, seen = on_a_line(0, 1, 3, 7), [*seen, *rewards]
        batch["rewards"] = rewards
        found = policy.learn_on_batch(batch)["td_error"] if replays else policy.postprocess_trajectory(batch)["rewards"]
        np.testing.assert_allclose(found - rewards, formula([1, 1, 2, 4], distances, auto_beta(seen)), rtol=1e-3)
        distances += [1, 1, 2, 4]
    assert float(policy.exploration.stats()["re3_beta"]) == pytest.approx(last * unit, 1e-4)


def test_an_automatic_beta_decays_skips_padding_and_is_in_the_units_of_normalised_rewards():
    policy = make_policy(config={"normalize_rewards": True}, beta="auto", beta_schedule="linear_decay", rho=0.5)
    for padded in (1000, -7):
        real = np.arange(4) < 3
        steps = on_a_line(0, 1, 3, 7, loss_mask=real, terminateds=~real, truncateds=~real, new_obs=np.zeros((4, 2)))
        policy.observe(steps | {"rewards": np.where(real, -3.0, padded)})
    policy.exploration.end_iteration()
    scale = float(tfrl.losses.reward_scale(policy))
    assert scale > 2
    assert float(policy.exploration.stats()["re3_beta"]) == pytest.approx(0.5 * 3 / scale, 1e-4)


def test_asking_for_errors_does_not_move_an_automatic_beta():
    policy = make_policy(True, beta="auto")
    before = re3_state(policy)
    np.testing.assert_allclose(policy.compute_td_error(on_a_line(0, 1, 3)), 1 + formula([1, 1, 2], beta=1), rtol=1e-5)
    np.testing.assert_equal(re3_state(policy), before)


def test_update_beta():
    assert update_beta("constant", 0.2, 0.1, 7) == 0.2
    assert update_beta("linear_decay", 0.2, 0.1, 0) == 0.2
    assert update_beta("linear_decay", 0.2, 0.1, 2) == pytest.approx(0.162)
    assert update_beta([[0, 1.0], [100, 0.0]], 0.2, 0.1, 25) == 0.75
    with pytest.raises(ConfigError, match="linear_decay"):
        update_beta("linear", 0.2, 0.1, 0)
    with pytest.raises(ConfigError, match="beta must be at least 0"):
        update_beta("constant", -0.2, 0.1, 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"beta_schedule": "linear"}, "Unknown exploration_config.beta_schedule.*linear_decay"),
        ({"beta_schedule": [[0, 1], [5, -1]]}, "beta_schedule must be at least 0"),
        ({"k_nn": 0}, "k_nn must be at least 1"),
        ({"beta": -0.1}, "beta must be at least 0"),
        ({"beta": "Auto"}, "a number, a schedule or \"auto\", not 'Auto'"),
        ({"rho": 2}, "rho must be at most 1"),
        ({"embeds_dim": 0}, "embeds_dim must be at least 1"),
        ({"memory_size": -1}, "memory_size must be at least 0"),
        ({"random_timesteps": -1}, "random_timesteps must be at least 0"),
        ({"encoder_net_config": {"fcnet_hidden": [3]}}, "fcnet_hiddens"),
        ({"sub_exploration": {"type": "RE3"}}, "cannot be RE3"),
        ({"sub_exploration": "Greedy"}, "sub_exploration must be a dict"),
        ({"knn": 3}, "k_nn"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(ConfigError, match=words):
        make_policy(**settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rho": 0.3}, "rho has no effect"),
        ({"beta_schedule": [[0, 1]]}, "beta has no effect"),
        ({"encoder_net_config": {"conv_filters": [[4, 2, 1]]}}, "conv_filters has no effect"),
    ],
)
def test_an_idle_setting_is_pointed_out(settings, words):
    with pytest.warns(UserWarning, match=words):
        make_policy(**settings)


def test_embeddings_of_another_width_are_refused():
    with pytest.raises(DataError, match="embeds_dim is 2"):
        make_policy(embeds_dim=2).postprocess_trajectory(on_a_line(0, 1))


def test_uniform_actions_come_before_those_of_the_sub_exploration():
    re3 = SMALL | {"random_timesteps": 10, "sub_exploration": {"epsilon": 0.0}}
    policy = tfrl.DQNPolicy(PLANE, spaces.Discrete(4), {"seed": 0, "compile": "eager", "exploration_config": re3})
    assert isinstance(policy.exploration.sub_exploration, EpsilonGreedy)
    obs = np.ones((2000, 2))
    np.testing.assert_allclose(np.bincount(policy.compute_actions(obs)[0]) / 2000, 0.25, atol=0.04)
    policy.timestep.assign(10)
    np.testing.assert_array_equal(policy.compute_actions(obs)[0], policy.compute_actions(obs, explore=False)[0])

"""From raw observations to legal actions: encoding, normalisation, rescaling and bad input."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from probes import TINY, TINY_LSTM, Counter, assert_identical, box, samples

import tfrl


def seen_by_model(policy, batch, model_out):
    return {"seen": batch["obs"]}


SpyPolicy = tfrl.VPGPolicy.with_updates("SpyPolicy", extra_action_out_fn=seen_by_model)


class NinetyThenOneTen(Counter):
    def observe(self):
        return np.float32([90 + 20 * (self.steps % 2)])


@pytest.mark.medium
def test_every_path_normalises_and_only_training_moves_the_statistics(tmp_path):
    vpg = tfrl.VPG(NinetyThenOneTen([2]), policy_class=SpyPolicy, normalize_rewards=False, model=TINY)
    vpg.train()
    before = vpg.policy.get_weights()
    vpg.save(tmp_path)
    for policy in (vpg.policy, tfrl.load_policy(tmp_path, policy_class=SpyPolicy)):
        for explore in (True, False):
            assert policy.compute_single_action([110], explore=explore)[2]["seen"] == pytest.approx([1])
            assert policy.compute_actions([[110], [80]], explore=explore)[2]["seen"][:, 0] == pytest.approx([1, -2])
    vpg.evaluate(episodes=1)
    batch = vpg.env_runner_group.sample(num_episodes=1)
    assert (batch["obs"][:, 0].tolist(), batch["seen"][:, 0].tolist()) == ([90, 110], pytest.approx([-1, 1]))
    after = vpg.policy.get_weights()
    assert_identical(after | {"timestep": 0}, before | {"timestep": 0})


def test_the_normaliser_holds_the_pooled_statistics_of_real_steps():
    vpg = tfrl.VPG(
        lambda: Counter([2, 9, 4]), policy_class=SpyPolicy, normalize_observations=True, num_envs=2, compile="eager"
    )
    seen = []
    for count in (1, 3, 2):
        seen.extend(vpg.env_runner_group.sample(num_episodes=count)["obs"][:, 0])
        vpg.env_runner_group.sync_weights()
        vpg.env_runner_group.sync_weights()
    expected = (np.array([0, 7]) - np.mean(seen)) / np.std(seen)
    np.testing.assert_allclose(vpg.policy.compute_actions([[0], [7]])[2]["seen"][:, 0], expected, rtol=1e-5)


@pytest.mark.medium
@pytest.mark.parametrize("compile", ["eager", "xla"])
def test_box_actions_are_rescaled_and_clipped(compile, tmp_path):
    def make_model(*_):
        return keras.Sequential([keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant([[1, -9]]))])

    policy_class = tfrl.VPGPolicy.with_updates(make_model=make_model)
    live = policy_class(box(1, low=-5, high=5), box(1, low=10, high=20), {"compile": compile})
    live.save(tmp_path)
    for policy in (live, tfrl.load_policy(tmp_path, policy_class=policy_class)):
        assert policy.compute_actions([[0.5], [3.0]], explore=False)[0].tolist() == [[17.5], [20]]
        assert policy.compute_single_action([0.5], explore=False)[0].tolist() == [17.5]
        assert policy.compute_single_action([3.0])[0].tolist() == [20]


def test_spaces_that_do_not_start_at_zero():
    discrete, multi = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([3, 2], start=[-1, 5])
    policy = SpyPolicy(discrete, discrete, {"seed": 0, "compile": "eager"})
    actions, _, extra = policy.compute_actions([-1] * 200)
    assert (set(actions), extra["seen"][0].tolist()) == ({-1, 0, 1}, [1, 0, 0])
    np.testing.assert_allclose(policy.compute_log_likelihoods(actions, [-1] * 200), extra["action_logp"])
    actions, _, extra = SpyPolicy(multi, multi, {"seed": 0, "compile": "eager"}).compute_actions([[-1, 6]] * 200)
    assert [set(column) for column in actions.T] == [{-1, 0, 1}, {5, 6}]
    assert extra["seen"][0].tolist() == [1, 0, 0, 0, 1]


def test_keys_match_by_name_and_a_mask_may_follow_nested_actions():
    action_space = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(2)), ("b", box(1))])
    mask = spaces.Dict([("z", spaces.MultiBinary(2)), ("a", spaces.MultiBinary(2))])
    space = spaces.Dict([("y", box(1)), ("x", box(1)), ("action_mask", mask)])
    obs = {"action_mask": {"a": [[0, 1]] * 50, "z": [[1, 0]] * 50}, "x": [[0.25]] * 50, "y": [[0.5]] * 50}
    actions, _, extra = SpyPolicy(space, action_space, {"compile": "graph"}).compute_actions(obs)
    assert (set(actions["a"]), set(actions["z"])) == ({1}, {0})
    assert {key: value[0, 0] for key, value in extra["seen"].items()} == {"x": 0.25, "y": 0.5}


def test_a_recurrent_policy_takes_and_gives_its_state():
    policy = tfrl.PPOPolicy(box(2), box(1), {"model": TINY_LSTM, "seed": 0})
    initial, obs = policy.get_initial_state(), samples(box(2), 3)
    assert type(initial) is list and {part.shape for part in initial} == {(4,)}
    _, state, _ = policy.compute_actions(obs, [np.stack([part] * 3) for part in initial], explore=False)
    assert_identical(policy.compute_actions(obs, explore=False)[1], state)
    actions, later, _ = policy.compute_actions(obs, state, explore=False)
    action, single, _ = policy.compute_single_action(obs[1], [part[1] for part in state], explore=False)
    np.testing.assert_allclose(single, [part[1] for part in later], atol=1e-6)
    np.testing.assert_allclose(action, actions[1], atol=1e-6)
    assert not np.allclose(later, state)
    with pytest.raises(tfrl.DataError, match="state"):
        policy.compute_actions(obs, initial)


def test_acting_at_any_batch_size_is_traced_once():
    traces = []
    policy_class = tfrl.VPGPolicy.with_updates(extra_action_out_fn=lambda _, batch, __: traces.append(batch) or {})
    policy = policy_class(box(2), spaces.Discrete(2), {"model": TINY})
    for size in [*range(1, 51)] * 2:
        assert policy.compute_actions(np.zeros((size, 2)))[0].shape == (size,)
    # With a free batch axis the trace stays out of XLA, which would compile it again for each size.
    assert [batch["obs"].shape[0] for batch in traces] == [None]


MASKED = spaces.Dict(x=box(2), n=spaces.Discrete(3), action_mask=spaces.MultiBinary(2))
GOOD = {"x": [0.0, 0.0], "n": 1, "action_mask": [1, 1]}


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (GOOD | {"x": [0.0]}, r"obs\['x'\].*shape"),
        (GOOD | {"x": [[0.0, 0.0]]}, r"obs\['x'\].*shape"),
        (GOOD | {"x": [0.0, np.nan]}, r"obs\['x'\].*NaN"),
        (GOOD | {"x": [0.0, 1e300]}, r"obs\['x'\]"),
        (GOOD | {"x": ["a", "b"]}, r"obs\['x'\].*numbers"),
        (GOOD | {"x": None}, r"obs\['x'\]"),
        (GOOD | {"n": 3}, r"obs\['n'\].*outside"),
        (GOOD | {"action_mask": [0, 0]}, "action_mask.*all zero"),
        ({"x": [0.0, 0.0], "action_mask": [1, 1]}, "key 'n'"),
        ((GOOD, {}), "dict"),
    ],
)
def test_a_bad_observation_is_named(obs, message):
    policy = tfrl.VPGPolicy(MASKED, spaces.Discrete(2), {"model": TINY})
    with pytest.raises(tfrl.DataError, match=message):
        policy.compute_single_action(obs)


def test_a_mask_that_does_not_fit_the_actions_is_refused():
    for action_space in (spaces.Discrete(3), box(2)):
        with pytest.raises(tfrl.UnsupportedSpaceError, match="action_mask"):
            tfrl.VPGPolicy(MASKED, action_space)


@pytest.mark.medium
@pytest.mark.parametrize("mode", ["auto", "graph"])
def test_extra_columns_are_recorded_row_by_row_or_named(mode):
    def sample(columns):
        policy_class = tfrl.VPGPolicy.with_updates(extra_action_out_fn=lambda _, batch, __: columns(batch["obs"][:, 0]))
        vpg = tfrl.VPG(lambda: Counter([9]), policy_class=policy_class, num_envs=2, model=TINY, compile=mode)
        return vpg.env_runner_group.sample(num_steps=4)

    with pytest.raises(tfrl.ConfigError, match="'rewards', which is the environment's"):
        sample(lambda step: {"rewards": step})
    batch = sample(lambda step: {"pair": [step, {"inner": [step + 10]}]})
    assert_identical(batch["pair"], (np.array([0, 1, 0, 1]), {"inner": (np.array([10, 11, 10, 11]),)}))
    for value in (0.5, [1.0, 2.0, 3.0]):
        with pytest.raises(tfrl.ConfigError, match="'odd' a row for each of 2"):
            sample(lambda step, value=value: {"odd": np.float32(value)})

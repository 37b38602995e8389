"""Slates: each slot's true probability, padding, and learning from them."""

import numpy as np
import pytest
from bandit_support import TS, UCB, bandit, box, learn, quiet, same_state
from gymnasium import spaces
from loaders import in_session

import tfrl

pytestmark = [quiet, pytest.mark.slow]
MASKED = spaces.Dict({"x": box(1), "action_mask": spaces.MultiBinary(4)})


def requests(rows, mask=(1, 1, 1, 1)):
    return {"x": np.ones((rows, 1)), "action_mask": np.tile(mask, (rows, 1))}


@pytest.mark.parametrize(("kind", "settings"), [(TS, {}), (UCB, {"floor": 0.1}), ("EpsilonGreedy", {"epsilon": 0.4})])
def test_each_slot_has_the_probability_of_a_single_choice_among_the_rest(kind, settings, tmp_path):
    policy = bandit(MASKED, 4, kind, compile="auto" if kind == TS else "eager", **settings)
    learn(policy, requests(8), [0, 1, 2, 3] * 2, [0, 1, 0.5, 1, 1, 0.5, 1, 0.3])
    found = [policy.compute_slates(requests(6000), 2)]
    if kind == TS:
        policy.export_model(tmp_path, slate_size=2)
        (reply,) = in_session({tmp_path: [("slate", {f"obs_{key}": each for key, each in requests(6000).items()})]})[
            tmp_path
        ]
        found.append((reply["actions"], reply["action_prob"]))
    first = policy.action_probabilities(requests(1))[0]
    second = policy.action_probabilities(requests(4) | {"action_mask": 1 - np.eye(4)})
    for slates, probs in found:
        np.testing.assert_allclose(probs, np.column_stack([first[slates[:, 0]], second[tuple(slates.T)]]), atol=1e-6)
        np.testing.assert_allclose(
            np.bincount(slates @ [4, 1], minlength=16) / 6000, (first[:, None] * second).flat, atol=0.025
        )


def test_a_row_with_too_few_is_padded_and_its_slate_is_learned_as_rows():
    policy, twin = bandit(MASKED, 4, TS), bandit(MASKED, 4, TS)
    obs = {"x": [[1], [2], [3]], "action_mask": [[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]]}
    slates, probs = policy.compute_slates(obs, 5)
    assert np.sort(slates).tolist() == [[-1, -1, -1, 1, 3], [-1] * 5, [-1, 0, 1, 2, 3]]
    np.testing.assert_allclose(probs, [[1 / 2, 1, 0, 0, 0], [0] * 5, [1 / 4, 1 / 3, 1 / 2, 1, 0]], atol=1e-6)
    rewards, owners = np.where(slates < 0, np.nan, slates), np.nonzero(slates >= 0)[0]
    policy.learn_on_batch({"obs": obs, "actions": slates, "rewards": rewards, "action_prob": probs})
    learn(twin, {key: np.array(part)[owners] for key, part in obs.items()}, slates[slates >= 0], rewards[slates >= 0])
    assert same_state(policy.get_weights(), twin.get_weights())
    assert (policy.compute_slates(requests(1), 3, explore=False)[0] == policy.top_k(requests(1), 3)).all()
    with pytest.raises(tfrl.DataError, match="rewards has shape .3,.*each slot"):
        learn(policy, obs, slates, [1, 0, 1])


def test_slates_of_candidates_that_vary():
    policy = bandit(spaces.Dict({"item": box(2, 1)}), 2, TS)
    slates, probs = policy.compute_slates([{"item": [[1]]}, {"item": [[1], [2], [3]]}], 2)
    assert slates[0].tolist() == [0, -1] and probs[0].tolist() == [1, 0] and slates[1, 0] != slates[1, 1]


@pytest.mark.parametrize("kind", [UCB, TS])
def test_twenty_days_of_slates_end_on_the_best(kind):
    rng, policy, obs = np.random.default_rng(0), bandit(box(1), 20, kind, compile="graph"), np.ones((500, 1))
    rates = rng.permutation(np.linspace(0.02, 0.2, 20))
    for _ in range(20):
        slates, _ = policy.compute_slates(obs, 3)
        learn(policy, obs, slates, rng.random(slates.shape) < rates[slates])
    assert rates[policy.compute_slates(obs, 3)[0]].mean() > 0.93 * np.sort(rates)[-3:].mean()

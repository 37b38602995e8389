"""n-step rows against worked examples and a slow reference."""

import numpy as np
import pytest
import tree

from tfrl.errors import ConfigError, DataError
from tfrl.replay.adders import NStepAdder


def one_env(rewards, terminated=(), truncated=()):
    time = np.arange(len(rewards))[:, None]
    return {
        "obs": time.astype(np.float32),
        "new_obs": time.astype(np.float32) + 1,
        "actions": time.copy(),
        "rewards": np.array(rewards, np.float32)[:, None],
        "terminateds": np.isin(time, terminated),
        "truncateds": np.isin(time, truncated),
    }


def targets(rows, max_q=5.0):
    return rows["rewards"] + rows["discounts"] * ~rows["terminateds"] * max_q


def test_a_short_tail_waits_and_then_bootstraps_with_its_own_discount():
    n_step = NStepAdder(3, 0.9)
    assert targets(n_step.push(one_env([1, 1, 1, 1]))) == pytest.approx([6.355, 6.355])
    assert targets(n_step.waiting()) == pytest.approx([5.95, 5.5])
    assert targets(n_step.flush()) == pytest.approx([5.95, 5.5])
    assert n_step.flush() is None
    assert n_step.push(one_env([1, 1])) is None


def test_waiting_leaves_the_tail_to_be_completed():
    n_step = NStepAdder(3, 0.9)
    n_step.push(one_env([1, 1, 1, 1]))
    n_step.waiting()
    assert targets(n_step.push(one_env([1, 1]))) == pytest.approx([6.355, 6.355])


@pytest.mark.parametrize("next_reward", [100, np.nan])
@pytest.mark.parametrize(("end", "expected"), [("truncated", [6.85, 6.5]), ("terminated", [2.8, 2.0])])
def test_returns_stop_at_an_episodes_end(end, expected, next_reward):
    rows = NStepAdder(3, 0.9).push(one_env([1, 2, next_reward], **{end: [1]}))
    assert targets(rows) == pytest.approx(expected)
    assert rows["new_obs"].tolist() == [2, 2]
    assert rows["discounts"] == pytest.approx([0.81, 0.9])
    assert rows["discounts"].dtype == rows["rewards"].dtype == np.float32


def test_integer_rewards_are_not_rounded():
    fragment = one_env([0, 0]) | {"rewards": np.array([[1], [1]]), "infos": [{}, {"lives": 3}]}
    assert NStepAdder(2, 0.5).push(fragment)["rewards"].tolist() == [1.5]


def random_steps(rng, length, num_envs):
    shape = (length, num_envs)
    ids = np.arange(length * num_envs).reshape(shape)
    terminateds, truncateds = rng.random((2, *shape)) < 0.12
    mask = np.ones(shape, bool)
    for t in range(1, length):  # Dummy steps, sometimes several, follow some episodes.
        mask[t] = ~((terminateds[t - 1] | truncateds[t - 1] | ~mask[t - 1]) & (rng.random(num_envs) < 0.5))
    return {
        "obs": {"id": ids, "pair": (rng.random((*shape, 2)), ids.astype(np.uint8))},
        "new_obs": {"id": -ids, "pair": (rng.random((*shape, 2)), ids.astype(np.uint8))},
        "actions": ids.copy(),
        "bonus": rng.random(shape),
        "rewards": np.where(mask, rng.normal(size=shape), np.nan),
        "terminateds": terminateds,
        "truncateds": truncateds,
        "loss_mask": mask,
    }


def at(nest, index):
    return tree.map_structure(lambda leaf: leaf[index].copy(), nest)


def reference_row(steps, start, env, n, gamma):
    row, total = at(steps, (start, env)), 0.0
    for t in range(start, min(start + n, len(steps["rewards"]))):
        total += gamma ** (t - start) * steps["rewards"][t, env]
        if steps["terminateds"][t, env] or steps["truncateds"][t, env]:
            break
    del row["loss_mask"]
    last = {name: at(steps[name], (t, env)) for name in ("new_obs", "terminateds", "truncateds")}
    return row | last | {"rewards": total, "discounts": gamma ** (t - start + 1)}


@pytest.mark.parametrize("n", [1, 2, 3, 7])
@pytest.mark.parametrize(("num_envs", "longest"), [(1, 1), (3, 1), (1, 4), (3, 12)])
def test_any_cut_into_fragments_gives_the_reference_rows(n, num_envs, longest):
    rng = np.random.default_rng([n, num_envs, longest])
    steps, n_step, start, given = random_steps(rng, 40, num_envs), NStepAdder(n, 0.9), 0, []
    while start < 40:
        stop = start + rng.integers(1, longest + 1)
        fragment = at(steps, slice(start, stop))
        rows = n_step.push(fragment)
        given += [at(rows, index) for index in range(len(rows["rewards"]))] if rows else []
        for leaf in tree.flatten(fragment):  # A runner may reuse its arrays.
            leaf[...] = 0
        start = stop
    rows = n_step.flush()
    given += [at(rows, index) for index in range(len(rows["rewards"]))] if rows else []

    given.sort(key=lambda row: row["actions"])
    expected = [reference_row(steps, t, env, n, 0.9) for t, env in np.argwhere(steps["loss_mask"])]
    tree.assert_same_structure(given, expected)
    np.testing.assert_allclose(np.hstack(tree.flatten(given)), np.hstack(tree.flatten(expected)), rtol=1e-6)


def test_a_bad_fragment_is_refused_and_the_tail_survives():
    n_step, good = NStepAdder(3, 0.9), one_env([1, 1])
    n_step.push(good)
    for bad, message in [
        ({name: column.repeat(2, axis=1) for name, column in good.items()}, "environments"),
        (good | {"bonus": good["rewards"]}, "bonus"),
        (good | {"actions": np.zeros((3, 1))}, "actions"),
        (good | {"rewards": np.zeros(2)}, "time, environments"),
        ({"rewards": good["rewards"]}, "new_obs"),
    ]:
        with pytest.raises(DataError, match=message):
            n_step.push(bad)
    assert targets(n_step.flush()) == pytest.approx([5.95, 5.5])
    with pytest.raises(ConfigError, match="n_step"):
        NStepAdder(0, 0.9)

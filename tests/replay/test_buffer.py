"""Replay: storage, priorities, saved state and shared frames."""

import io
import subprocess
import sys

import numpy as np
import pytest
import tree

from tfrl.errors import CheckpointError, ConfigError, DataError
from tfrl.memory import machine_memory
from tfrl.replay import buffer as replay, frames
from tfrl.replay.adders import NStepAdder
from tfrl.replay.buffer import ReplayBuffer, check_fits
from tfrl.replay.sum_tree import SumTree


def rows_for(ids):
    """Rows whose every value follows from their id."""
    ids = np.asarray(ids)
    image = ((ids[:, None] + np.arange(2)) % 251).astype(np.uint8)[:, :, None, None]
    return {
        "obs": {"pair": (ids.astype(np.int32), ids % 2 == 0), "image": np.tile(image, (1, 1, 32, 32))},
        "actions": np.stack([ids, -ids], axis=1).astype(np.float16),
        "rewards": ids.astype(np.float32),
    }


def assert_same(given, expected):
    tree.assert_same_structure(given, expected)
    for left, right in zip(tree.flatten(given), tree.flatten(expected), strict=True):
        assert (left.dtype, left.shape) == (right.dtype, right.shape)
        assert left.tobytes() == right.tobytes()


def sampled_ids(buffer, count=200):
    """Samples, and checks that each row is the one that its id names."""
    rows = buffer.sample(count)
    ids = rows.pop("row_ids")
    rows.pop("weights", None)
    assert ids.dtype == np.int64
    assert_same(rows, rows_for(ids))
    return set(ids.tolist())


def through_a_file(state):
    file = io.BytesIO()
    np.savez(file, **state)
    file.seek(0)
    return dict(np.load(file, allow_pickle=False))


def test_importing_replay_loads_no_tensorflow():
    code = "import sys, tfrl.replay.buffer, tfrl.replay.adders; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# Storage


@pytest.mark.parametrize("alpha", [0.0, 0.6])
@pytest.mark.parametrize("capacity", [1, 7])
def test_the_newest_rows_are_kept_through_wraparound_and_oversized_adds(alpha, capacity):
    buffer, total = ReplayBuffer(capacity, alpha=alpha, seed=0), 0
    for count in [1, 0, 3, 5, 7, 1, 23, 6, 2]:
        buffer.add(rows_for(np.arange(total, total + count)) | {"infos": [{"any": object()}]})
        total += count
        assert (len(buffer), buffer.num_added) == (min(total, capacity), total)
        assert sampled_ids(buffer) == set(range(max(0, total - capacity), total))
    assert ("weights" in buffer.sample(1)) == (alpha > 0)


def test_the_first_add_may_bring_columns_that_reserve_did_not_see():
    buffer = ReplayBuffer(4)
    buffer.reserve(rows_for([0]))
    assert len(buffer) == 0 < buffer.nbytes
    with pytest.raises(DataError, match="empty"):
        buffer.sample(1)
    buffer.add(rows_for([3]) | {"bonus": np.array([6.0])})
    buffer.reserve(rows_for([0]))
    assert buffer.sample(1)["bonus"].tolist() == [6.0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bonus": np.zeros(2)}, "new: .'bonus'"),
        ({"obs": {"pair": (np.zeros(2), np.zeros(2))}}, "Missing: .'obs/image'"),
        ({"rewards": np.zeros((2, 1))}, "rewards with shape"),
        ({"rewards": np.zeros(3)}, "one length"),
        ({"rewards": np.array([None, None])}, "rewards as numbers"),
        ({"obs": rows_for([8, 9])["obs"] | {"pair": (np.full(2, 0.5), np.zeros(2))}}, "pair/0 as int32"),
        ({}, "priorities"),
    ],
)
def test_a_bad_add_changes_nothing(change, message):
    buffer = ReplayBuffer(3, alpha=1.0)
    buffer.add(rows_for(range(3)))
    before = through_a_file(buffer.get_state())
    with pytest.raises(DataError, match=message):
        buffer.add(rows_for([8, 9]) | change, np.ones(2 if change else 3))
    assert_same(buffer.get_state(), before)


@pytest.mark.parametrize("settings", [{"capacity": 0}, {"alpha": -1}, {"alpha": np.nan}, {"epsilon": -1}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ConfigError):
        ReplayBuffer(**{"capacity": 1} | settings)


def test_a_capacity_beyond_memory_is_refused_with_its_size(monkeypatch):
    with pytest.raises(ConfigError, match=r"replay_capacity.* 4,000,000\.0 GB"):
        ReplayBuffer(10**15).reserve({"rewards": np.zeros(1, np.float32)})
    monkeypatch.setattr(replay, "machine_memory", lambda: (1e9, 1e9))
    atari = dict.fromkeys(["obs", "new_obs"], np.zeros((1, 4, 84, 84), np.uint8))
    check_fits(100_000, atari)
    with pytest.raises(ConfigError, match=r"replay_capacity.* 7\.3 GB"):
        check_fits(1_000_000, atari)


@pytest.mark.parametrize(
    ("entry", "file", "stat"),
    [("0::/a/b", "a/memory.max", "anon"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes", "total_rss")],
)
def test_a_limit_on_an_enclosing_cgroup_counts(tmp_path, entry, file, stat):
    limit = tmp_path / "sys/fs/cgroup" / file
    for path, text in {
        tmp_path / "proc/self/cgroup": entry,
        limit: "5000\n",
        limit.with_name("memory.stat"): f"cache 3000\n{stat} 1000\n",
        limit.parent / "b" / limit.name: "max\n",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert machine_memory(tmp_path) == (5000, 4000)


# Priorities


def test_priorities_give_the_known_probabilities_and_weights():
    buffer = ReplayBuffer(10, alpha=1.0, seed=0)
    buffer.add(rows_for(range(3)), np.array([1, 1, 2]))
    assert buffer.probabilities().tolist() == [0.25, 0.25, 0.5]
    for count in [100] + [1] * 10:  # The normaliser is the buffer's largest weight, not the batch's.
        rows = buffer.sample(count, beta=1.0)
        assert_same(rows["weights"], np.array([1, 1, 0.5], np.float32)[rows["row_ids"]])


@pytest.mark.parametrize("capacity", [5, 5000, 70_001])  # No level under the top, one, and two.
def test_priorities_follow_a_slow_reference(capacity):
    rng = np.random.default_rng(capacity)
    buffer = ReplayBuffer(capacity, alpha=0.7, epsilon=0.01, seed=0)
    reference, largest = [], 1.0
    for step in range(12):
        count = int(rng.integers(1, capacity // 3 + 3))
        given = rng.uniform(0.1, 3, count) if step % 2 else None
        buffer.add({"rewards": np.zeros(count)}, given)
        reference += [largest] * count if given is None else given.tolist()
        largest, oldest = max(largest, *reference[-count:]), max(0, len(reference) - capacity)
        buffer.sample(1)
        ids = rng.integers(-1, len(reference) + 2, 30)  # Overwritten, unknown and repeated ones too.
        errors = rng.normal(size=30) * 3
        errors[:3] = np.nan, np.inf, -np.inf
        buffer.update_priorities(ids, errors)
        for row, error in zip(ids[3:], errors[3:], strict=True):
            if oldest <= row < len(reference):
                reference[row] = abs(error) + 0.01
                largest = max(largest, reference[row])
        expected = np.array(reference[oldest:]) ** 0.7
        expected /= expected.sum()
        np.testing.assert_allclose(buffer.probabilities(), expected, rtol=1e-9)
        weights, rows = (len(expected) * expected) ** -0.4, buffer.sample(50, beta=0.4)
        np.testing.assert_allclose(rows["weights"], (weights / weights.max())[rows["row_ids"] - oldest], 1e-6)


@pytest.mark.parametrize("capacity", [20, 100_000])
def test_every_slice_of_a_sample_follows_the_priorities(capacity):
    heavy = np.array([0, 1, 17, capacity // 2, capacity - 1])
    priorities = np.zeros(capacity)
    priorities[heavy] = [1, 2, 3, 4, 10]
    buffer = ReplayBuffer(capacity, alpha=1.0, epsilon=0.0, seed=0)
    buffer.add({"rewards": np.zeros(capacity)}, priorities)
    for ids in buffer.sample(40_000)["row_ids"].reshape(4, -1):
        assert (ids[:, None] == heavy).mean(axis=0) == pytest.approx([0.05, 0.1, 0.15, 0.2, 0.5], abs=0.02)


def test_non_finite_and_extreme_priorities_leave_sampling_sound():
    buffer = ReplayBuffer(4, alpha=2.0, epsilon=0.0, seed=0)
    buffer.add(rows_for([0]), np.array([3.0]))
    buffer.add(rows_for([1, 2]), np.array([np.nan, np.inf]))
    assert buffer.probabilities() == pytest.approx([1 / 3] * 3)
    for errors in ([0.0, 0.0, 0.0], [1e308, 1e308, 0.0]):
        buffer.update_priorities(np.arange(3), np.array(errors))
        assert buffer.probabilities().sum() == pytest.approx(1)
        assert np.isfinite(buffer.sample(20, beta=1.0)["weights"]).all()


@pytest.mark.parametrize("uniform", [0.0, np.nextafter(1.0, 0.0)])
def test_no_empty_slot_is_drawn_after_100_000_updates(uniform):
    class Extreme:
        def random(self, shape):
            return np.full(shape, uniform)

    rng, sums, filled = np.random.default_rng(0), SumTree(100_000, 1.0), np.arange(300, 777)
    for _ in range(400):
        sums.set(rng.choice(filled, 250), 10 ** rng.uniform(-12, 12, 250))
        assert np.isin([*sums.draw(32, rng), *sums.draw(1, Extreme())], filled).all()
    sums.set(filled, 1e-9)  # A tree adjusted by differences would now be mostly rounding error.
    np.testing.assert_allclose(sums.probabilities(filled), 1 / len(filled), rtol=1e-12)


# Saved state


@pytest.mark.parametrize("alpha", [0.0, 0.6])
@pytest.mark.parametrize(("capacity", "count"), [(300, 0), (5000, 500), (300, 500)])
def test_a_restored_buffer_continues_bit_for_bit(alpha, capacity, count):
    def advance(buffer):
        buffer.add(rows_for(buffer.num_added + np.arange(3)))
        rows = buffer.sample(32, beta=0.5)
        buffer.update_priorities(rows["row_ids"], rows["rewards"] / 7)
        return rows, buffer.probabilities()

    original, restored = (ReplayBuffer(capacity, alpha=alpha, seed=seed) for seed in (0, 1))
    while original.num_added < count:
        advance(original)
    restored.set_state(through_a_file(original.get_state()))
    assert (len(restored), restored.num_added) == (len(original), original.num_added)
    for _ in range(20):
        assert_same(advance(restored), advance(original))


def test_a_state_holds_views_of_the_filled_part_and_loading_copies_them():
    buffer, restored = ReplayBuffer(100_000, alpha=1.0), ReplayBuffer(100_000, alpha=1.0)
    buffer.add(rows_for(range(5)))
    state = buffer.get_state()
    assert sum(array.nbytes for array in state.values()) < 10_000
    restored.set_state(state)
    for name in state.keys() - {"header"}:
        assert np.shares_memory(state[name], buffer.get_state()[name])
        assert not np.shares_memory(state[name], restored.get_state()[name])


@pytest.mark.parametrize("capacity", [4, 10, 16])
@pytest.mark.parametrize(("old_alpha", "alpha"), [(1.0, 0.5), (1.0, 0.0), (0.0, 1.0)])
def test_a_state_loads_into_another_capacity_or_alpha(capacity, old_alpha, alpha):
    old, new = ReplayBuffer(10, alpha=old_alpha), ReplayBuffer(capacity, alpha=alpha, seed=0)
    old.add(rows_for(range(23)), np.arange(23.0))
    new.set_state(old.get_state())
    kept = np.arange(23 - min(capacity, 10), 23)
    masses = kept ** (alpha if old_alpha else 0.0)
    assert new.probabilities() == pytest.approx(masses / masses.sum())
    assert sampled_ids(new, 500) == set(kept)
    new.add(rows_for(range(23, 32)))
    again = ReplayBuffer(capacity, alpha=alpha)
    again.set_state(new.get_state())
    assert sampled_ids(again, 500) == set(range(32 - capacity, 32))


def test_a_damaged_state_is_refused_and_changes_nothing():
    buffer = ReplayBuffer(5, seed=0)
    buffer.add(rows_for(range(5)))
    state = through_a_file(buffer.get_state())
    for name in state:
        for damaged in ({key: state[key] for key in state if key != name}, state | {name: state[name][:2]}):
            with pytest.raises(CheckpointError):
                buffer.set_state(damaged)
    assert sampled_ids(buffer) == set(range(5))


# Shared frames


def stacked_fragments(rng, num_envs, length, zero_padding):
    """Endless fragments [length, num_envs, ...] of episodes that show their last four frames."""

    def frame():
        return np.frombuffer(rng.bytes(84 * 84), np.uint8).reshape(84, 84)

    def reset():
        first = frame()
        return [first * (not zero_padding)] * 3 + [first]

    stacks = [reset() for _ in range(num_envs)]
    while True:
        obs, new_obs = np.empty((2, length, num_envs, 4, 84, 84), np.uint8)
        ends = rng.random((length, num_envs)) < 0.02
        for t, env in np.ndindex(length, num_envs):
            obs[t, env] = stacks[env]
            new_obs[t, env] = stack = [*stacks[env][1:], frame()]
            stacks[env] = reset() if ends[t, env] else stack
        yield {"obs": obs, "new_obs": new_obs, "rewards": ends * 1.0, "terminateds": ends, "truncateds": ends}


@pytest.mark.parametrize(
    ("view", "num_envs", "length", "n", "num_shards"),
    [
        pytest.param(lambda stack: stack, 8, 1, 1, 1, id="interleaved"),
        pytest.param(lambda stack: np.moveaxis(stack, 1, -1), 4, 5, 3, 1, id="channels-last"),
        pytest.param(lambda stack: {"pixels": (stack,), "x": stack[:, 0, 0]}, 2, 9, 5, 1, id="nested"),
        pytest.param(lambda stack: stack[:, -1], 3, 4, 1, 1, id="unstacked"),
        pytest.param(lambda stack: stack, 1, 50, 3, 2, id="shard"),
    ],
)
def test_atari_rows_take_under_10_kb_and_come_back_whole(view, num_envs, length, n, num_shards):
    rng, buffer = np.random.default_rng(0), ReplayBuffer(1000, seed=0)
    runners = [(stacked_fragments(rng, num_envs, length, zero), NStepAdder(n, 0.9)) for zero in (False, True)]
    expected = {}
    while buffer.num_added < 2200:  # Over twice the capacity, so a frame that is never freed shows.
        for fragments, n_step in runners:
            for _ in range(num_shards):  # Only one in `num_shards` fragments comes here.
                rows = n_step.push(next(fragments))
            rows |= {name: view(rows[name]) for name in ("obs", "new_obs")}
            expected[buffer.num_added] = tree.map_structure(lambda leaf: leaf[0].copy(), rows)
            buffer.add(rows)
    assert 7000 < buffer.nbytes / len(buffer) < 9000

    sample = buffer.sample(600)
    known = [(index, row) for index, row in enumerate(sample.pop("row_ids")) if row in expected]
    assert known
    for index, row in known:
        assert_same(tree.map_structure(lambda leaf, index=index: leaf[index], sample), expected[row])


@pytest.mark.parametrize("colliding", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 32, 32), np.uint8),
        ((32, 40, 3), np.uint8),
        ((2, 24, 24, 3), np.uint8),
        ((40, 40, 1), np.uint8),
        ((16, 16, 2), np.float32),
        ((20, 30), np.float64),
        ((7, 7, 3), np.uint8),
    ],
)
def test_any_image_comes_back_bit_for_bit(monkeypatch, shape, dtype, colliding):
    monkeypatch.setattr(frames, "_BLOCK_BYTES", 10_000)
    if colliding:
        monkeypatch.setattr(frames.zlib, "crc32", lambda frame: frame[0] % 2)
    rng = np.random.default_rng(0)
    noise = rng.bytes(30 * np.prod(shape) * np.dtype(dtype).itemsize)  # As floats, it includes NaNs.
    images = np.frombuffer(noise, dtype).reshape(30, *shape)
    picks, buffer = rng.integers(30, size=(2, 120)), ReplayBuffer(11, seed=0)
    for start in range(0, 120, 4):
        obs, new_obs = images[picks[:, start : start + 4]]
        buffer.add({"obs": obs, "new_obs": new_obs})
        if start % 20 == 16:
            buffer.set_state(buffer.get_state())
        rows = buffer.sample(30)
        assert_same([rows["obs"], rows["new_obs"]], list(images[picks[:, rows["row_ids"]]]))


def test_running_out_of_memory_is_an_error_that_changes_nothing(monkeypatch):
    monkeypatch.setattr(frames, "_BLOCK_BYTES", 8 * 1024)
    images = np.random.default_rng(0).integers(256, size=(14, 32, 32), dtype=np.uint8)
    buffer = ReplayBuffer(100, seed=0)
    buffer.add({"obs": images[:1], "new_obs": images[1:2]})
    monkeypatch.setattr(frames, "machine_memory", lambda: (1e12, 1e6))
    with pytest.raises(ConfigError, match="GB.*replay_capacity"):
        buffer.add({"obs": images[2:6], "new_obs": images[6:10]})
    assert len(buffer) == 1
    # These six frames fit in the first block only if the failed add gave all of its own back.
    buffer.add({"obs": images[8:11], "new_obs": images[11:]})
    rows = buffer.sample(50)
    assert_same(rows["obs"], images[[0, 8, 9, 10]][rows["row_ids"]])


def test_a_fragments_priorities_follow_its_rows():
    rewards = np.float32([[1, 2], [3, 4], [5, 6]])  # [T, N]
    buffer = ReplayBuffer(8, alpha=1.0)
    buffer.add({"rewards": rewards, "loss_mask": rewards != 4}, priorities=rewards)
    np.testing.assert_allclose(buffer.probabilities(), np.array([1, 3, 5, 2, 6]) / 17)

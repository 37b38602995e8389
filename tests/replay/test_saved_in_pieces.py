"""Replay passes through a checkpoint without a second copy of it in memory."""

import tracemalloc

import numpy as np
import pytest
from probes import assert_identical

from tfrl.replay.buffer import ReplayBuffer
from tfrl.replay.table import SavedReplay
from tfrl.storage import checkpoint, state


def filled(capacity, shape, dtype, alpha=0.0, added=None):
    buffer, rng = ReplayBuffer(capacity, alpha=alpha, seed=0), np.random.default_rng(0)
    for count in np.diff(np.linspace(0, added or capacity, 9).astype(int)):
        obs = rng.integers(256, size=(count + 1, *shape), dtype=np.uint8).astype(dtype)
        buffer.add({"obs": obs[:-1], "new_obs": obs[1:], "rewards": rng.random(count)}, rng.random(count))
    return buffer


def load(folder, buffer):
    with checkpoint.opened(folder) as (_, archive):
        buffer.set_state({name: archive.lazy(name) for name in archive.names})
    return buffer


def extra_memory(act):
    """The most that was held at once, beyond what is held afterwards."""
    tracemalloc.start()
    try:
        act()
        after, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak - after


@pytest.mark.medium
@pytest.mark.parametrize(
    ("capacity", "shape", "dtype", "alpha"),
    [(1_000_000, (4,), np.float32, 0.6), (8000, (84, 84), np.uint8, 0.0)],
    ids=["narrow-rows", "images"],
)
@pytest.mark.parametrize("spare", [0, 1], ids=["same-capacity", "another"])
def test_extra_memory_is_under_a_tenth(tmp_path, capacity, shape, dtype, alpha, spare):
    old, new = filled(capacity, shape, dtype, alpha, capacity + 7), ReplayBuffer(capacity + spare, alpha=alpha)
    assert old.nbytes > 50e6
    assert extra_memory(lambda: checkpoint.write(tmp_path, {}, old.get_state())) < old.nbytes / 10
    assert extra_memory(lambda: load(tmp_path, new)) < old.nbytes / 10
    assert_identical(new.rows(slice(None, None, 97)), old.rows(slice(None, None, 97)))


@pytest.mark.parametrize("shape", [(3,), (2, 32, 32)])
@pytest.mark.parametrize("added", [30, 50, 83])
@pytest.mark.parametrize("capacity", [11, 50, 64])
def test_any_cut_into_pieces_gives_the_same_buffer(tmp_path, monkeypatch, shape, added, capacity):
    monkeypatch.setattr(state, "PIECE_BYTES", 400)
    old = filled(50, shape, np.uint8, 0.6, added)
    checkpoint.write(tmp_path, {}, old.get_state())
    loaded, pushed = load(tmp_path, ReplayBuffer(capacity, alpha=0.6)), ReplayBuffer(capacity, alpha=0.6)
    saved = SavedReplay(old.get_state())
    for rows, priorities in saved.batches(capacity):  # As a shard is filled.
        pushed.add(rows, priorities)
    pushed.count_on_from(saved.header)
    newest = old.probabilities()[-capacity:]
    for new in (loaded, pushed):
        assert_identical(new.rows(), old.rows(slice(-capacity, None)))
        np.testing.assert_allclose(new.probabilities(), newest / newest.sum())
    assert_identical(pushed.sample(20), loaded.sample(20))

"""Cutting logged rows into runs that a network can take at once."""

import numpy as np
import pytest

from tfrl.datasets.preprocessing import runs_of_episodes


@pytest.mark.parametrize(
    ("ends", "size", "runs"),
    [
        ([2, 3, 7, 8], 3, [[0, 1, 2], [3, 4, 5, 6], [7]]),
        ([2, 3], 1, [[0, 1], [2]]),
        ([2, 3], 99, [[0, 1, 2]]),
        ([], 3, []),
    ],
)
def test_runs_hold_every_row_once_and_end_with_an_episode(ends, size, runs):
    assert [run.tolist() for run in runs_of_episodes(np.array(ends, int), size)] == runs

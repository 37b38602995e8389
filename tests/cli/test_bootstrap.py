"""The intervals of `tfrl compare`, on runs whose true mean is known to be 0."""

import numpy as np
import pytest
from scipy import stats

from tfrl.cli.bootstrap import interval

TRIALS = 500  # A share near 95% is then known to about 1%.
RETURNS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: 1 - rng.exponential(size=n),
    "three in ten fail": lambda rng, n: 0.3 - (rng.random(n) < 0.3) + rng.normal(0, 0.1, n),
}


def coverage(draw):
    rng = np.random.default_rng(0)
    return np.mean([low <= 0 <= high for _, low, high in (interval(*draw(rng), resamples=400) for _ in range(TRIALS))])


@pytest.mark.parametrize(
    ("kind", "seeds", "least"),
    [
        ("normal", 3, 0.93),
        ("normal", 5, 0.93),
        ("skewed", 3, 0.89),
        ("skewed", 5, 0.89),
        ("three in ten fail", 10, 0.93),
    ],
)
def test_an_interval_holds_the_mean_about_as_often_as_it_says(kind, seeds, least):
    assert least <= coverage(lambda rng: [RETURNS[kind](rng, seeds)]) <= 0.99


@pytest.mark.parametrize(("kind", "seeds", "spread"), [("normal", 3, 1), ("normal", 8, 0.3), ("skewed", 3, 1)])
def test_equal_groups_seldom_seem_to_differ(kind, seeds, spread):
    assert 0.92 <= coverage(lambda rng: [RETURNS[kind](rng, 3), spread * RETURNS[kind](rng, seeds)]) <= 0.995


def test_it_is_a_little_wider_than_students_for_even_data_and_reaches_toward_a_long_tail():
    even, tailed = [1.0, 2, 3, 4, 5], [0.0, 9, 9.5, 10, 10.5]
    (value, low, high), students = interval(even), stats.ttest_1samp(even, 0).confidence_interval()
    assert [value - low, high - value] == pytest.approx([1.07 * (students.high - value)] * 2, rel=0.08)
    value, low, high = interval(tailed)
    assert value - low > 1.5 * (high - value)


def test_it_repeats_in_any_order_and_unit():
    first, second = np.array([3.0, 1, 8, 2]), np.array([5.0, 9, 7])
    assert interval(first, second) == interval(first[::-1], second[::-1])
    np.testing.assert_allclose(
        interval(1e-6 * first + 1, 1e-6 * second + 1), 1e-6 * np.array(interval(first, second)), 1e-6
    )


def test_seeds_that_all_agree_add_no_width():
    assert interval([0.1] * 3) == pytest.approx((0.1, 0.1, 0.1))
    assert interval([1, 2, 4], [5, 5, 5]) == pytest.approx(np.array(interval([1, 2, 4])) - 5)

"""Estimates show their numbers to a useful precision, and say what their intervals are."""

import math

import pytest

from tfrl.ope import Estimate, Estimates
from tfrl.ope.comparison import Comparison
from tfrl.ope.display import rounded
from tfrl.ope.fitted import ValueEstimate


@pytest.mark.parametrize(
    ("numbers", "shown"),
    [
        ((-256550.4, -256571.2, -256530.9), "-256,550.4 -256,571.2 -256,530.9"),
        ((6612.66, 2347.48, 9277.85), "6,613 2,347 9,278"),
        ((0.00281, 0.0, 0.01234), "0.0028 0.0000 0.0123"),
        ((-1e-9, -2.0, 2.0), "0.00 -2.00 2.00"),
        ((2.25, 2.25, 2.25), "2.250 2.250 2.250"),
        ((1.0, 1 - 1e-15, 1 + 1e-15), "1.0000000 1.0000000 1.0000000"),
        ((12.345678, -math.inf, math.inf), "12.35 -inf inf"),
        ((0.0, 0.0, 0.0), "0 0 0"),
        ((2e-9, 1e-9, 3e-9), "2e-09 1e-09 3e-09"),
        ((2e30, 1e30, 3e30), "2e+30 1e+30 3e+30"),
        ((math.nan,) * 3, "nan nan nan"),
    ],
)
def test_numbers_have_the_digits_that_their_interval_supports(numbers, shown):
    assert rounded(*numbers) == shown.split()


def test_an_estimate_names_its_interval():
    assert repr(Estimate(2812.9, 2347.48, 3277.85)) == "2,813 (confidence interval 2,347 to 3,278)"
    assert repr(ValueEstimate(-256550.4, -257000.0, -256100.0, ["Too few."], 1200, 0.9)).splitlines() == [
        "value -256,550 (90% confidence interval -257,000 to -256,100), from 1,200 episodes",
        "Warning: Too few.",
    ]


def test_the_four_estimates_are_a_table():
    each = Estimate(0.15, 0.1, 0.25)
    noisy = Estimate(0.15, 0.0, 2.5)
    assert repr(Estimates(noisy, each, each, each, 1500.2, ["Fitted."], 4000, 0.95, True)).splitlines() == [
        "estimator  value    low   high",
        "IPS        0.150  0.000  2.500  inverse propensity scoring",
        "SNIPS      0.150  0.100  0.250  the same, self-normalised",
        "DM         0.150  0.100  0.250  the direct method",
        "DR         0.150  0.100  0.250  doubly robust: start with this one",
        "value is a decision's mean reward, and low to high its 95% confidence interval.",
        "The effective sample size is 1,500 of 4,000 decisions. The estimates are cross-fitted.",
        "Warning: Fitted.",
    ]


def test_a_comparison_is_a_table_in_which_a_name_cannot_steer_the_terminal():
    name = "new\x1b[2J"
    gains = {name: Estimate(2812.9, 2347.48, 3277.85), "rule": Estimate(0.0, 0.0, 0.0)}
    values = {name: Estimate(6612.66, 6000.0, 7000.0), "rule": Estimate(3799.76, 3500.0, 4000.0)}
    assert repr(Comparison(gains, values, "rule", [f"{name}: Too few."], 0.8)).splitlines() == [
        "policy      value   gain    low   high",
        r"new\x1b[2J  6,613  2,813  2,347  3,278  better",
        "rule        3,800                       the baseline",
        "value is a decision's mean reward.",
        "low to high is the 80% confidence interval of the gain over the baseline.",
        r"Warning: new\x1b[2J: Too few.",
    ]

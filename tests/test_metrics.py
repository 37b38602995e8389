"""The reductions of `algorithm.metrics`."""

import time

import numpy as np
import pytest

from tfrl import ConfigError
from tfrl.metrics import Metrics


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, 3.75),
        ({"window": 2}, 3),
        ({"reduce": "sum"}, 15),
        ({"reduce": "min"}, 1),
        ({"reduce": "max"}, 8),
        ({"reduce": "max", "window": 2}, 4),
        ({"reduce": "ema", "ema_coeff": 0.5}, 3.125),
    ],
    ids=str,
)
def test_reductions(how, expected):
    metrics = Metrics()
    for value in (1, np.float32(8), np.int64(4), 2.0):
        metrics.log_value(("outer", "inner"), value, **how)
    assert metrics.peek(("outer", "inner")) == expected
    assert metrics.peek() == {"outer": metrics.peek("outer")} == {"outer": {"inner": expected}}


def test_an_ema_may_be_asked_for_as_a_mean_with_a_coefficient():
    metrics = Metrics()
    for value in (0, 8):
        metrics.log_value("x", value, reduce="mean", ema_coeff=0.25)
    assert metrics.peek("x") == 2


@pytest.mark.parametrize("change", [{"reduce": "sum"}, {"window": 3}, {"ema_coeff": 0.5}], ids=str)
def test_a_key_cannot_change_how_it_is_reduced(change):
    metrics = Metrics()
    metrics.log_value("x", 1, window=2)
    with pytest.raises(ConfigError, match="'x'"):
        metrics.log_value("x", 1, **change)


def test_aggregate_weighs_by_count():
    metrics = Metrics()
    metrics.aggregate([{"loss": 1, "deep": {"x": 0}, "count": 3}, {"loss": 5, "deep": {"x": 4}, "count": 1}], key="a")
    metrics.aggregate([{"loss": 1}, {"loss": 5}, {"loss": 99}], key=("b", "c"), counts=[1, 3, 0])
    assert metrics.peek() == {"a": {"loss": 2, "deep": {"x": 1}, "count": 4}, "b": {"c": {"loss": 4}}}


def test_numpy_counts_give_plain_numbers():
    metrics = Metrics()
    metrics.aggregate([{"loss": 1.0}, {"loss": 5.0}], counts=np.array([3, 1], np.float32))
    assert type(metrics.peek("loss")) is float


def test_log_time_adds_up_blocks_even_if_one_raises(monkeypatch):
    metrics, clock = Metrics(), iter([0, 2, 10, 13])
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: next(clock))
        with metrics.log_time(("timers", "work")):
            pass
        with pytest.raises(ZeroDivisionError), metrics.log_time(("timers", "work")):
            raise ZeroDivisionError
    assert metrics.peek(("timers", "work")) == 5


def test_mistakes_are_named():
    metrics = Metrics()
    metrics.log_value("loss", 1)
    assert metrics.peek("other", default=None) is None
    with pytest.raises(KeyError, match="'loss'"):
        metrics.peek("los")
    with pytest.raises(ConfigError, match="clash"):
        metrics.log_value(("loss", "inner"), 1)
    with pytest.raises(ConfigError, match="one number"):
        metrics.log_value("loss", [1, 2])
    with pytest.raises(ConfigError, match="'mean'"):
        metrics.log_value("new", 1, reduce="maen")
    assert metrics.peek() == {"loss": 1}

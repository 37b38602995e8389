"""Named numbers, reduced over time and reported as a nested dict."""

import contextlib
import math
import numbers
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsFloat, TypeAlias

from tfrl.errors import ConfigError, suggest

Key: TypeAlias = str | tuple[str, ...]
Results: TypeAlias = dict[str, Any]  # Numbers, in dicts that nest to any depth.

_REDUCTIONS = ("mean", "ema", "sum", "min", "max")
_RAISE = object()


def readable(number: float) -> str:
    """A figure in the user's units: to one decimal, or to three digits where that would show too few."""
    return f"{number:.3g}" if 0 < abs(number) < 10 and round(number, 1) != number else f"{number:.1f}"


class _Series:
    """One key's values. With a window it keeps the latest ones; without, only their reduction."""

    def __init__(self, reduce: str, window: int | None, ema_coeff: float, per_iteration: bool) -> None:
        self.reduce, self.window, self.ema_coeff, self.per_iteration = (
            reduce,
            window,
            ema_coeff,
            per_iteration,
        )
        self.values: deque[float] = deque(maxlen=window or 1)
        self.weight = 0.0
        self.stale = False  # A per-iteration value stands until the next iteration logs its own.

    def push(self, value: float, weight: float = 1.0) -> None:
        if self.stale:
            self.values.clear()
            self.weight, self.stale = 0.0, False
        self.weight += weight
        if self.window is None and self.values:
            old = self.values[0]
            if self.reduce == "mean":
                value = old + (value - old) * weight / self.weight
            elif self.reduce == "ema":
                value = old + (value - old) * self.ema_coeff
            else:
                value = self._reduce((old, value))
        self.values.append(value)

    def _reduce(self, values: Iterable[float]) -> float:
        return min(values) if self.reduce == "min" else max(values) if self.reduce == "max" else sum(values)

    def peek(self) -> float:
        if not self.values:
            return math.nan
        total = self._reduce(self.values)
        return total / len(self.values) if self.reduce == "mean" else total


class Metrics:
    """An algorithm's metrics, as `algorithm.metrics`. A key is a name, or a tuple of names for a nested one."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, ...], _Series] = {}
        self._branches: dict[tuple[str, ...], Metrics] = {}

    def branch(self, path: tuple[str, ...]) -> "Metrics":
        """Metrics of their own, with a state of their own, which results show under `path`."""
        return self._branches.setdefault(path, Metrics())

    def log_value(
        self,
        key: Key,
        value: SupportsFloat,
        *,
        reduce: str | None = None,
        window: int | None = None,
        ema_coeff: float | None = None,
    ) -> None:
        """Logs a number. A key keeps the reduction that it was first logged with.

        Args:
            key: The metric.
            value: The number.
            reduce: What is reported: "mean" (the default), "ema", "sum", "min" or "max".
            window: How many of the latest values that covers, also across iterations. None: 100 for a mean, and the
                whole run for a sum, a minimum or a maximum.
            ema_coeff: The weight of each new value in an exponential moving average. None: 0.01.
        """
        path = _path(key)
        series = self._series.get(path) or self.declare(path, reduce=reduce, window=window, ema_coeff=ema_coeff)
        reduce = "ema" if reduce == "mean" and ema_coeff is not None else reduce
        for name, asked in (("reduce", reduce), ("window", window), ("ema_coeff", ema_coeff)):
            if asked not in (None, kept := getattr(series, name)):
                raise ConfigError(f"The metric {key!r} was first logged with {name}={kept!r}, not {asked!r}.")
        series.push(_number(value, path))

    def declare(
        self,
        key: Key,
        *,
        reduce: str | None = None,
        window: int | None = None,
        ema_coeff: float | None = None,
    ) -> _Series:
        """Makes a key appear in results, as NaN until it has a value."""
        reduce = reduce or ("mean" if ema_coeff is None else "ema")
        if reduce == "mean" and ema_coeff is not None:
            reduce = "ema"
        if reduce not in _REDUCTIONS:
            raise ConfigError(f"Unknown reduction {reduce!r}. {suggest(reduce, _REDUCTIONS)}")
        if window is not None and (window < 1 or reduce == "ema"):
            raise ConfigError(f"The window of {key!r} must be 1 or more, and an EMA has none.")
        if ema_coeff is not None and not (0 < ema_coeff <= 1 and reduce == "ema"):
            raise ConfigError(f"ema_coeff of {key!r} must be in (0, 1], and only an EMA has one.")
        if reduce == "mean":
            window = window or 100
        return self._add(_path(key), _Series(reduce, window, ema_coeff or 0.01, per_iteration=False))

    @contextlib.contextmanager
    def log_time(self, key: Key) -> Iterator[None]:
        """Logs the seconds that a `with` block takes, summed over the iteration."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._per_iteration(_path(key), "sum").push(time.perf_counter() - start)

    def aggregate(
        self,
        results: Iterable[Mapping[str, Any]],
        *,
        key: Key = (),
        counts: Iterable[float] | None = None,
    ) -> None:
        """Logs nested dicts of means under `key`. The iteration reports their mean, weighted by count.

        A result's count is its entry in `counts`, else its own "count", else 1. Counts and the entries whose
        names start with "num_" are summed instead, and those whose names end in "_lifetime" keep the latest.
        """
        results = list(results)
        weights = [result.get("count", 1) for result in results] if counts is None else list(counts)
        weights = [_number(weight, ("count",)) for weight in weights]
        if len(weights) != len(results):
            raise ConfigError(f"aggregate got {len(results)} results and {len(weights)} counts.")
        for result, weight in zip(results, weights, strict=True):
            for path, value in flatten(result, _path(key)):
                self._take(path, value, weight)

    def _take(self, path: tuple[str, ...], value: SupportsFloat, weight: float) -> None:
        if path[-1].endswith("_lifetime"):
            self.log_value(path, value, reduce="max", window=1)
        elif weight > 0:
            self._per_iteration(path, "sum" if _is_summed(path[-1]) else "mean").push(_number(value, path), weight)

    def peek(self, key: Key = (), default: Any = _RAISE) -> Any:
        """The current value of a key, or the nested dict of those under it."""
        prefix = _path(key)
        if prefix in self._series:
            return self._series[prefix].peek()
        values = {path: series.peek() for path, series in self._series.items() if path[: len(prefix)] == prefix}
        for root, metrics in self._branches.items():
            values |= flatten(metrics.peek(), root)
        if prefix in values:
            return values[prefix]
        found: dict[str, Any] = {}
        for path, value in values.items():
            if path[: len(prefix)] == prefix:
                branch = found
                for name in path[len(prefix) : -1]:
                    branch = branch.setdefault(name, {})
                branch[path[-1]] = value
        if found or not prefix:
            return found
        if default is _RAISE:
            known = ["/".join(path) for path in self._series]
            raise KeyError(f"Nothing is logged under {key!r}. {suggest('/'.join(prefix), known)}")
        return default

    def log_values(self, path: tuple[str, ...], values: Iterable[float]) -> None:
        """Logs many values at once, to a declared key that has a window."""
        self._series[path].values.extend(values)

    def forget(self, *names: str) -> None:
        """Drops all that is logged under these top-level names."""
        self._series = {path: series for path, series in self._series.items() if path[0] not in names}

    def clear(self, is_chosen: Callable[[str], bool]) -> None:
        """Empties the series whose last name is chosen. They stay declared."""
        for path, series in self._series.items():
            if is_chosen(path[-1]):
                series.values.clear()

    def end_iteration(self) -> None:
        for series in self._series.values():
            series.stale = series.per_iteration
        for metrics in self._branches.values():
            metrics.end_iteration()

    def _per_iteration(self, path: tuple[str, ...], reduce: str) -> _Series:
        return self._series.get(path) or self._add(path, _Series(reduce, None, 1.0, per_iteration=True))

    def _add(self, path: tuple[str, ...], series: _Series) -> _Series:
        for other in self._series:
            if other != path and other[: len(path)] == path[: len(other)]:
                raise ConfigError(f"The metrics {other} and {path} clash: a number cannot hold others.")
        return self._series.setdefault(path, series)

    def get_state(self) -> list[dict[str, Any]]:
        # Values go as text, since JSON has no NaN.
        return [
            {"key": path, **vars(series), "values": [repr(value) for value in series.values]}
            for path, series in self._series.items()
        ]

    def set_state(self, state: list[dict[str, Any]]) -> None:
        for saved in state:
            fresh = _Series(saved["reduce"], saved["window"], saved["ema_coeff"], saved["per_iteration"])
            series = self._series.setdefault(tuple(saved["key"]), fresh)
            series.values.clear()
            series.values.extend(int(text) if text.isdigit() else float(text) for text in saved["values"])
            series.weight, series.stale = saved["weight"], saved["stale"]


def flatten(nested: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The (path, value) pairs of a nested dict."""
    for name, value in nested.items():
        if isinstance(value, dict):
            yield from flatten(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _is_summed(name: str) -> bool:
    return name == "count" or name.startswith("num_")


def _path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)


def _number(value: Any, path: tuple[str, ...]) -> float:
    if type(value) is float:
        return value
    try:
        return int(value) if isinstance(value, int | numbers.Integral) else float(value)
    except (TypeError, ValueError):
        raise ConfigError(f"The metric {'/'.join(path)} must be one number, not {value!r}.") from None

"""Logs, and policies whose true values are known, for benchmarks/estimates.py."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from real_units import heating, inventory, seats

Rule = Callable[[np.ndarray], np.ndarray]  # From observations [B, d] to actions.

ROWS = 18_200  # 200 shops for 91 days.
_TRUE_STEPS = 500_000


class Setting(NamedTuple):
    """A task, the rule that made its logs, and the rules to judge, from the nearest to the furthest."""

    make: Callable[[], gym.Env]
    gamma: float
    horizon: int | None
    noises: tuple[float, float]  # Of the narrow log and the wide: a deviation, or the chance of a random choice.
    rules: dict[str, Rule]  # The first is the logged one, without its noise.


def fill_to(level: float) -> Rule:
    return lambda obs: np.clip(level - obs[:, :1], 0, inventory.LARGEST_ORDER_KG)


def pallets(rule: Rule) -> Rule:
    return lambda obs: np.rint(rule(obs)[:, 0] / 250).astype(int)


def warm_by(kelvin: float) -> Rule:
    return lambda obs: heating.thermostat(obs - [kelvin, kelvin, 0])


def fares_times(factor: float) -> Rule:
    return lambda obs: np.clip(factor * seats.even_pace(obs), seats.LOWEST_FARE, seats.HIGHEST_FARE)


def constant(action: float) -> Rule:
    return lambda obs: np.full((len(obs), 1), action)


def lean(*weights: float) -> Rule:
    return lambda obs: (obs @ weights > 0).astype(int)


def swing_up(strength: float) -> Rule:
    def torque(obs: np.ndarray) -> np.ndarray:
        cos, sin, speed = obs.T
        energy = speed**2 / 2 + 15 * (cos - 1)  # 0 at rest on top.
        wanted = np.where(cos > 0.85, -10 * sin - 2 * speed, -energy * np.where(speed < 0, -1, 1))
        return strength * np.clip(wanted, -2, 2)[:, None]

    return torque


SETTINGS = {
    "inventory": Setting(
        inventory.make,
        0.99,
        None,
        (250, 700),
        {f"{level} kg": fill_to(level) for level in (2400, 2200, 2000, 1500)} | {"base stock": inventory.base_stock},
    ),
    "pallets": Setting(
        inventory.make_discrete,
        1.0,
        91,
        (0.05, 0.5),
        {f"{level} kg": pallets(fill_to(level)) for level in (2000, 1900, 2500, 1200, 600)},
    ),
    "heating": Setting(
        heating.make,
        1.0,
        96,
        (40, 200),
        {f"{kelvin:+} K": warm_by(kelvin) for kelvin in (1, 0.85, 0.5, -2)} | {"400 W": constant(400)},
    ),
    "seats": Setting(
        seats.make,
        1.0,
        None,
        (10, 50),
        {f"x {factor}": fares_times(factor) for factor in (1, 1.04, 1.15, 0.6)} | {"250 euros": constant(250)},
    ),
    "cartpole": Setting(
        functools.partial(gym.make, "CartPole-v1"),
        0.99,
        None,
        (0.2, 0.7),
        {
            "balance": lean(0.1, 0.3, 3, 1),
            "pole only": lean(0, 0, 3, 1),
            "weak": lean(0, 0, 3, 0.05),
            "spin only": lean(0, 0, 0, 1),
            "left": lean(0, 0, 0, 0),
        },
    ),
    "pendulum": Setting(
        functools.partial(gym.make, "Pendulum-v1"),
        0.97,
        None,
        (0.3, 1.5),
        {f"x {strength}": swing_up(strength) for strength in (0.8, 0.9, 0.5, 0.1, -0.5)},
    ),
}


def noisy(rule: Rule, noise: float, space: gym.Space, seed: int) -> Rule:
    """`rule` with a log's noise."""
    rng = np.random.default_rng(seed)

    def act(obs: np.ndarray) -> np.ndarray:
        actions = rule(obs)
        if isinstance(space, gym.spaces.Discrete):
            return np.where(rng.random(len(obs)) < noise, rng.integers(space.n, size=len(obs)), actions)
        return np.clip(actions + rng.normal(0, noise, actions.shape), space.low, space.high)

    return act


def log(setting: Setting, noise: float, seed: int) -> dict[str, np.ndarray]:
    """Whole episodes of the first rule with noise, until there are `ROWS` rows."""
    env, rows = setting.make(), []
    act = noisy(next(iter(setting.rules.values())), noise, env.action_space, seed)
    env.reset(seed=seed)
    while len(rows) < ROWS:
        obs, has_ended = env.reset()[0], False
        while not has_ended:
            action = act(obs[None])[0].astype(env.action_space.dtype)
            new_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, new_obs, terminated, truncated))
            obs, has_ended = new_obs, terminated or truncated
    names = "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def true_value(setting: Setting, rule: Rule) -> tuple[float, float]:
    """The mean return without a time limit, and its standard error. All rules meet the same luck."""
    steps = setting.horizon or (int(np.log(3e-4) / np.log(setting.gamma)) if setting.gamma < 1 else 20)
    envs = [setting.make() for _ in range(_TRUE_STEPS // steps)]
    envs = [env.env if isinstance(env, gym.wrappers.TimeLimit) else env for env in envs]
    obs = np.stack([env.reset(seed=10**6 + index)[0] for index, env in enumerate(envs)])
    returns, live = np.zeros(len(envs)), np.ones(len(envs), bool)
    for step in range(steps):
        actions = rule(obs).astype(envs[0].action_space.dtype)
        for index in np.flatnonzero(live):
            obs[index], reward, terminated, _, _ = envs[index].step(actions[index])
            is_last = step == steps - 1 and setting.gamma < 1 and not terminated  # It stands for all later steps.
            returns[index] += setting.gamma**step * reward / (1 - setting.gamma * is_last)
            live[index] = not terminated
    return float(returns.mean()), float(returns.std() / len(envs) ** 0.5)


class Case(NamedTuple):
    task: str
    width: str  # Of the log.
    name: str  # Of the rule.
    noise: float  # Of the log.
    rule: Rule
    is_near: bool  # Whether it is the logged rule, with its noise or without.

    @property
    def truth_key(self) -> str:
        return f"{self.task}/{self.name}" + (f"/{self.width}" if self.name == "logged" else "")


def cases(seed: int) -> Iterator[Case]:
    for task, setting in SETTINGS.items():
        first = next(iter(setting.rules.values()))
        for width, noise in zip(("narrow", "wide"), setting.noises, strict=True):
            rules = {"logged": noisy(first, noise, setting.make().action_space, seed + 1)} | setting.rules
            for index, (name, rule) in enumerate(rules.items()):
                yield Case(task, width, name, noise, rule, index < 2)

"""The logs that benchmarks/offline.py learns from. Each is made once, and kept in a folder."""

from pathlib import Path
from typing import NamedTuple

import tfrl

ROWS = 100_000


class Log(NamedTuple):
    env: str
    file: str | None = None  # One of d3rlpy's, in the folder that the user names.
    stop_at: float | None = None  # Or the return in training at which PPO is stopped, and recorded. Else: random play.


LOGS = {
    "cartpole-replay": Log("CartPole-v1", "cartpole-replay.h5"),
    "pendulum-replay": Log("Pendulum-v1", "pendulum-replay.h5"),
    "hopper-middling": Log("Hopper-v5", stop_at=800),
    "cartpole-random": Log("CartPole-v1"),
    "pendulum-random": Log("Pendulum-v1"),
}


def stopped_at(env: str, target: float, cache: Path) -> tfrl.Policy:
    """PPO's preset, as it is when its mean return in training first reaches `target`."""
    path = cache / f"{env}-{target:g}"
    if not path.exists():
        with tfrl.PPO.from_preset(env, seed=0, metrics_num_episodes_for_smoothing=30) as ppo:
            ppo.learn(callbacks=tfrl.callbacks.EarlyStopping(target)).policy.save(path)
    return tfrl.load_policy(path)


def load(name: str, files: Path, cache: Path) -> tfrl.Dataset:
    log = LOGS[name]
    if log.file is not None:
        return tfrl.Dataset.load(files / log.file)
    if not (cache / name).exists():
        policy = None if log.stop_at is None else stopped_at(log.env, log.stop_at, cache)
        tfrl.Dataset.record(policy, log.env, ROWS, seed=0).save(cache / name)
    return tfrl.Dataset.load(cache / name)

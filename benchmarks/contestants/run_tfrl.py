"""tfrl, through its public interface."""

import contextlib
import math
from typing import Any

import tfrl
from tfrl import backend

from . import stopwatch

# What the peers do, and have no setting for.
_AS_THE_PEERS = {"normalize_observations": False, "normalize_rewards": False}
_AS_THEIR: dict[str, dict[str, object]] = {
    "PPO": {"separate_critic_clip": False},
    "DQN": {"huber_threshold": 1.0},
    "TD3": {"saturation_penalty": 0.0, "target_noise": 0.2},
    "SAC": {},
}


def _placement(policy: Any) -> dict[str, Any]:
    """Where it ran, and what the rule for small policies makes of it."""
    import tensorflow as tf

    gpus = [tf.config.experimental.get_device_details(each) for each in tf.config.get_visible_devices("GPU")]
    return {
        "devices": policy.parts.variables.devices(),
        "gpus": [each.get("device_name") for each in gpus],
        "suits_cpu": policy.parts.suits_cpu(),
    }


def main() -> None:
    job = stopwatch.read_job()
    if job.get("as_command"):
        backend.load_tensorflow()
    scope = backend.device_scope(job["device"]) if "device" in job else contextlib.nullcontext()
    kind = getattr(tfrl, job["algorithm"])
    fields = kind.get_default_config().options  # An older checkout lacks some.
    equal = _AS_THE_PEERS | _AS_THEIR[job["algorithm"]] if job["peers"] else {}
    settings = {name: each for name, each in equal.items() if name in fields} | job["settings"]
    with scope:
        algorithm = kind(job["env"], seed=job["seed"], **settings)

    def learn(steps: int) -> int:
        algorithm.learn(steps, progress=False)
        return int(algorithm.env_steps)

    with algorithm:
        result = stopwatch.time_learning(job, learn)
        result["parameters"] = sum(math.prod(v.shape) for v in algorithm.policy.model.trainable_variables)
        if "device" in job:
            result |= _placement(algorithm.policy)
    stopwatch.report(result, ["tfrl", "tensorflow", "keras", "gymnasium"])


if __name__ == "__main__":
    main()

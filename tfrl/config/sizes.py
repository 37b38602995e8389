"""Refuses sizes that cannot fit, before anything is allocated. Each estimate is a lower bound."""

import itertools
import math
from collections.abc import Mapping

import gymnasium
import numpy as np

from tfrl.config.base import Config
from tfrl.memory import refuse_beyond_memory

_WEIGHT_BYTES = 16  # In float32: a weight, its gradient, and Adam's two moments.
_ROW_BYTES = 16  # An action, a reward and the flags.


def check_batches(config: Config, obs_bytes: int) -> None:
    """For the rows that an algorithm holds at once. Each has two observations of `obs_bytes`."""
    row_bytes = 2 * obs_bytes + _ROW_BYTES
    steps, envs = config.fragment_shape
    names = ["num_envs", "num_env_runners"] if config.num_env_runners else ["num_envs"]
    if "rollout_fragment_length" in config:
        names.append("rollout_fragment_length")
    else:
        steps = 1
    # The steps are kept one by one, and then copied into a fragment.
    refuse_beyond_memory(2 * steps * envs * row_bytes, f"A sample of {steps * envs:,} steps", _named(config, *names))
    for name, copies in (("train_batch_size", 1), ("n_step", envs), ("num_episodes_per_train_batch", 1)):
        if isinstance(rows := config.get(name), int):
            refuse_beyond_memory(rows * copies * row_bytes, f"Holding {rows * copies:,} rows", _named(config, name))


def check_network(config: Config, space: gymnasium.Space) -> None:
    """For the layers that `model` describes, on observations of `space`."""
    is_vector = isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1
    num_inputs = math.prod(space.shape or ()) if is_vector else 1
    model = config.model
    rows = config.get("train_batch_size", 1) if config.replays else 1
    stacks = {
        "fcnet_hiddens": [num_inputs, *(model.get("fcnet_hiddens") or ())],
        "post_fcnet_hiddens": [1, *(model.get("post_fcnet_hiddens") or ())],
        "conv_filters": [1, *(channels for channels, *_ in model.get("conv_filters") or ())],
        "lstm_cell_size": [model["lstm_cell_size"], 4 * model["lstm_cell_size"]] if model.get("use_lstm") else [],
    }
    for key, widths in stacks.items():
        # Each unit also has a bias, and a weight in at least one output.
        weights = sum((before + 2) * after for before, after in itertools.pairwise(widths))
        if key == "conv_filters":
            weights += sum(channels * _area(kernel) for channels, kernel, _ in model.get(key) or ())
        size = weights * _WEIGHT_BYTES + 4 * rows * sum(widths[1:])
        refuse_beyond_memory(size, f"A network of {weights:,} weights or more", f"model.{key}={model.get(key)}")
    for key, width in (model.get("embeddings") or {}).items():
        ids = getattr(space.get(key), "n", 1) if isinstance(space, gymnasium.spaces.Dict) else getattr(space, "n", 1)
        size = int(np.max(ids)) * width * 4
        refuse_beyond_memory(size, "Its table", f"model.embeddings[{key!r}]={width:,}")
    if config.exploration_config.get("type") == "RE3":
        _check_re3(config.exploration_config)


def _check_re3(settings: Mapping[str, object]) -> None:
    sizes = {key: size for key in ("memory_size", "embeds_dim") if isinstance(size := settings.get(key), int | float)}
    named = ", ".join(f"exploration_config.{key}={size:,.0f}" for key, size in sizes.items())
    # The one that is left out is in the hundreds at least.
    refuse_beyond_memory(4 * math.prod(sizes.values()) * 100 ** (2 - len(sizes)), "The memory of embeddings", named)


def _area(kernel: int | list[int]) -> int:
    return kernel**2 if isinstance(kernel, int) else math.prod(kernel)


def _named(config: Config, *names: str) -> str:
    return " with ".join(f"{name}={config[name]:,}" for name in names)

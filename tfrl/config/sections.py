"""The settings that have a structure of their own: `model`, `exploration_config`, and those for several agents."""

import inspect
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

from tfrl.config.options import Option, copy_plain
from tfrl.errors import LARGEST, ConfigError
from tfrl.nests import Columns

DEFAULT_ID = "default_policy"
_ID = re.compile(r"\w[\w.+=@ -]*(?<![ .])")


def _parse_filters(given: Any, current: Any, name: str) -> list[Any] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not all(
        isinstance(layer, list | tuple) and len(layer) == 3 for layer in given
    ):
        raise ConfigError(f"{name} must be [[channels, kernel, stride], ...], not {given!r}.")
    size = Option(None, kind=list[int] | int, low=1)
    layers = [[size.check(part, name) for part in layer] for layer in given]
    for channels, *sizes in layers:
        if isinstance(channels, list) or any(isinstance(each, list) and len(each) != 2 for each in sizes):
            raise ConfigError(f"In {name}, a kernel or stride is a number or [height, width]: {given!r}.")
    return layers


def _parse_sizes(given: object, current: object, name: str) -> dict[str, int]:
    if not isinstance(given, Mapping):
        raise ConfigError(f'{name} must be a dict from keys of the observation to sizes, such as {{"user": 16}}.')
    return {str(key): Option(None, kind=int, low=1).check(size, f"{name}[{key!r}]") for key, size in given.items()}


ENCODER_OPTIONS = {
    "fcnet_hiddens": Option([64, 64], "Widths of the dense layers for each vector input.", list[int], low=1),
    "fcnet_activation": Option("tanh", "Their activation, by its Keras name.", str),
    "conv_filters": Option(
        None,
        "Convolutions for each image input, as [[channels, kernel, stride], ...]. None: to suit the image.",
        parse=_parse_filters,
    ),
    "post_fcnet_hiddens": Option(
        None, "Widths of the ReLU layers after them. None: [512], or [128] below 36 pixels.", list[int] | None, low=1
    ),
}
MODEL_OPTIONS = ENCODER_OPTIONS | {
    "embeddings": Option({}, "The width of an embedding for each key that holds ids.", dict, parse=_parse_sizes),
    "max_lengths": Option({}, "The most items in each key that is a `Sequence`.", dict, parse=_parse_sizes),
    "channels": Option(None, "Where images have their channels. None: a guess.", Literal["first", "last"] | None),
    "legacy_images": Option(False, "Read images as release 0.1.0 did. Its checkpoints set this.", bool),
    "use_lstm": Option(False, "Put an LSTM on top of the encoders.", bool),
    "lstm_cell_size": Option(64, "The LSTM's width.", int, low=1),
    "max_seq_len": Option(16, "Steps in a training sequence of a recurrent model.", int, low=1),
    "vf_share_layers": Option(
        None, "The critic shares the actor's layers. None: only where there are images.", bool | None
    ),
    "log_std_init": Option(0.0, "Log of the first standard deviation of Box actions.", float),
    "state_space": Option(None, "What a centralised critic sees, as JSON. The algorithm sets it.", dict | None),
    "custom_model_config": Option({}, "Free settings for your own `make_model`.", dict),
}

# To set epsilon in one way is to drop what a preset or a checkpoint set in the other.
_TWO_WAYS = {"epsilon", "epsilon_schedule"}, {"initial_epsilon", "final_epsilon", "epsilon_timesteps"}


def merge_exploration(given: Any, current: Any, name: str) -> dict[str, Any]:
    """Settings of the same type merge; another type starts afresh. Its class checks them."""
    if not isinstance(given, Mapping):
        raise ConfigError(f'{name} must be a dict such as {{"type": "EpsilonGreedy"}}, not {given!r}.')
    merged, current = copy_plain(dict(given)), copy_plain(current or {})
    kind = merged.get("type", current.get("type"))
    if getattr(kind, "__name__", kind) == getattr(current.get("type"), "__name__", current.get("type")):
        for these, those in (_TWO_WAYS, _TWO_WAYS[::-1]):
            if these & merged.keys():
                current = {key: value for key, value in current.items() if key not in those}
        return current | merged
    wraps_another = kind == "RE3" or getattr(kind, "wraps_another", False)
    if wraps_another and current and merged.get("sub_exploration") is None:
        merged["sub_exploration"] = current.get("sub_exploration", current)
    return merged


def check_id(given: object, name: str) -> str:
    if not (isinstance(given, str) and _ID.fullmatch(given)):
        raise ConfigError(f"{name} cannot hold {given!r}: a policy's id is text that can name its export's folder.")
    return str(given)


def parse_ids(given: object, current: object, name: str) -> list[str] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple | set | frozenset | Mapping | type({}.keys())) or not given:
        raise ConfigError(f'{name} must be a list of one or more ids, such as ["a", "b"], not {given!r}.')
    ids = [check_id(each, name) for each in given]
    if len({each.lower() for each in ids}) < len(ids):
        raise ConfigError(f"{name} has an id twice: {ids}.")
    return sorted(ids) if isinstance(given, set | frozenset) else ids


def parse_policies(given: object, current: object, name: str) -> list[str] | dict[str, Columns] | None:
    ids = parse_ids(given, current, name)
    if not isinstance(given, Mapping):
        return ids
    return {each: _own_settings(own, f"{name}[{each!r}]") for each, own in given.items()}


def _own_settings(given: object, name: str) -> Columns:
    if isinstance(given, tuple) and len(given) == 4:  # As RLlib has them.
        named = zip(("policy_class", "observation_space", "action_space"), given, strict=False)
        return {key: value for key, value in named if value is not None} | _own_settings(given[3], name)
    if not isinstance(given, Mapping | None):
        raise ConfigError(f'{name} must be a dict of its own settings, such as {{"lr": 1e-3}}, not {given!r}.')
    return copy_plain(dict(given or {}))


def parse_mapping(
    given: object, current: object, name: str
) -> Callable[[Hashable, int], str] | dict[Hashable, str] | None:
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        given = dict(given)  # As a checkpoint has it, since an agent's id may be a number.
    if isinstance(given, Mapping):
        return {agent: check_id(each, name) for agent, each in given.items()}
    if given is None:
        return None
    if not callable(given):
        raise ConfigError(f"{name} must be a function (agent_id, episode), or a dict by agent, not {given!r}.")
    try:
        inspect.signature(given).bind(None, None)
    except TypeError as error:
        raise ConfigError(f"{name} must take (agent_id, episode), where episode is a number: {error}.") from None
    return given


def parse_limits(given: object, current: object, name: str) -> dict[str, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise ConfigError(
            f'{name} must be a dict from keys of info to limits, such as {{"lost": 16.0}}, not {given!r}.'
        )
    limit = Option(None, kind=float, low=-LARGEST, high=LARGEST)
    return {key: limit.check(each, f"{name}[{key!r}]") for key, each in given.items()} or None

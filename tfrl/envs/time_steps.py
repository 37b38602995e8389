"""An environment that gives time steps, as those of dm_env and TF-Agents do, as a Gymnasium environment.

Both are recognised by their methods, so neither package is imported.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Literal, Protocol, TypeGuard

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, Tuple
from gymnasium.vector import VectorEnv

from tfrl import nests, spaces
from tfrl.data.costs import as_number
from tfrl.envs.specs import (
    CONTEXT,
    ITEM,
    NUM_ARMS,
    PER_ARM,
    WRAPPER,
    action_leaf,
    find_mask,
    observation_leaf,
    parts_of,
    space_of,
    with_dicts,
)
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import SpaceChecker
from tfrl.spaces.masks import has_mask, num_choices

_FIRST, _MID, _LAST = 0, 1, 2  # Both packages number their step types so.
_FIELDS = ("step_type", "reward", "discount", "observation")


class GivesTimeSteps(Protocol):
    """What a `dm_env.Environment` and a TF-Agents `PyEnvironment` have in common."""

    def observation_spec(self) -> Nest: ...

    def action_spec(self) -> Nest: ...

    def reset(self) -> Nest: ...

    def step(self, action: Nest) -> Nest: ...


def gives_time_steps(env: object) -> TypeGuard[GivesTimeSteps]:
    """Whether `env` is such an environment. A class is not, nor a Gymnasium wrapper that shows the methods of one."""
    if isinstance(env, type | gymnasium.Env | VectorEnv):
        return False
    return all(callable(getattr(env, name, None)) for name in ("observation_spec", "action_spec", "reset", "step"))


class TimeStepEnv(gymnasium.Env):
    """A `dm_env.Environment` or a TF-Agents `PyEnvironment` as a Gymnasium environment.

    tfrl applies it for you wherever it takes an environment. Use it yourself to give one of its options, to add
    Gymnasium's wrappers, or in a loop of your own.

    Specs become spaces, and actions go back in the structure, shape and dtype of their spec. An export takes and
    gives values in the terms of the spaces:

    | Spec | As an observation | As an action |
    |---|---|---|
    | Floats | `Box` | `Box` |
    | `DiscreteArray` | `Discrete` | `Discrete` |
    | One bounded integer | `Discrete` if it is a scalar with at most 100 values, else `Box` | `Discrete` |
    | Several integers | `Box` | `MultiDiscrete` |
    | Booleans | `MultiBinary`; `Discrete` for a scalar, and `Box` for a picture | `MultiBinary`; `Discrete` for one |
    | A dict or a named tuple | `Dict` | `Dict` |
    | A tuple or a list | `Tuple` | `Tuple` |

    A last step with a discount of 0 terminates the episode, and any other truncates it. In an observation for
    TF-Agents' bandits, with "global" and "per_arm", the latter is renamed "item", and "num_actions" becomes a mask.

    `reset(seed=)` calls the environment's `seed` method, or seeds the task of dm_control's, and warns if it can do
    neither. `get_info` gives each step's `info`, and `render` and `close` are passed on. The environment's other public
    attributes can be read through this one.

    Args:
        env: The environment. If it is batched, its batch size must be 1.
        action_mask: The key or the index of the part of the observation that is 1 for each action that is allowed, and
            0 for the others. That part is renamed "action_mask", and what is left of a tuple goes under "observation".
            None finds a part with a name such as "legal_actions" or "valid_moves". Without one, it refuses any part, at
            any depth, that has an entry for each action and the name or the spec of a mask: booleans, bounds of 0 and
            1, or integers without bounds. False says that there is no mask, as beside a one-hot observation.
        ignore_discount: Whether to accept a discount other than 1 before the last step. It then has no effect, so
            multiply the algorithm's `gamma` by it.

    Attributes:
        env: The environment that was given.

    Raises:
        ConfigError: If `env` is a `TFEnvironment` or a batch of several, or it is unclear whether it has a mask.
        UnsupportedSpaceError: If a spec is of text, or of integer actions without bounds.

    Example:
        ```python
        def make_env():
            return tfrl.envs.TimeStepEnv(MyPyEnvironment(), action_mask="mask")


        dqn = tfrl.DQN(make_env).learn(10_000)
        ```
    """

    metadata = {"render_modes": ["rgb_array"]}
    render_mode = "rgb_array"

    def __init__(
        self,
        env: GivesTimeSteps,
        *,
        action_mask: str | int | Literal[False] | None = None,
        ignore_discount: bool = False,
    ) -> None:
        _check_kind(env)
        self.env, self._ignore_discount = env, ignore_discount
        self._name, self._is_batched = type(env).__name__, bool(getattr(env, "batched", False))
        self._has_info, self._has_warned = callable(getattr(env, "get_info", None)), False
        self._action_spec = env.action_spec()
        self._action_leaves = nests.with_paths(self._action_spec)
        self.action_space = space_of(self._action_spec, action_leaf, f"{self._name}'s action")
        given = space_of(env.observation_spec(), observation_leaf, f"{self._name}'s observation")
        self._checker = SpaceChecker(given, "observation spec")
        self._choices, parts = num_choices(self.action_space), parts_of(given)
        is_per_arm = {CONTEXT, PER_ARM} <= parts.keys() and ITEM not in parts
        has_items = is_per_arm and (parts[PER_ARM].shape or ())[:-1] == (self._choices,)
        self._renamed: dict[str | int, str] = {PER_ARM: ITEM} if has_items else {}
        self._counts_arms = is_per_arm and NUM_ARMS in parts and action_mask is None and not has_mask(given)
        self._mask_key = NUM_ARMS if self._counts_arms else find_mask(given, self._choices, action_mask, self._name)
        self.observation_space = given
        if self._mask_key is not None or self._renamed:
            mask = {} if self._mask_key is None else {MASK_KEY: MultiBinary(self._choices)}
            self.observation_space = Dict(self._beside_mask(parts, Tuple) | mask)
        self._may_lack_mask = bool(self._choices) and action_mask is None and not has_mask(self.observation_space)

    def reset(self, *, seed: int | None = None, options: Columns | None = None) -> tuple[Nest, Columns]:
        """Starts an episode, and returns its first observation. Its `info` is empty: `get_info` tells of the last step.

        Args:
            seed: Seeds the environment first.
            options: Must be empty, since such an environment takes none.
        """
        if options:
            raise ConfigError(f"The reset() of {self._name} takes no options, but got {sorted(options)}.")
        super().reset(seed=seed)
        if seed is not None and not _seed(self.env, seed % 2**32) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._name}, or the environment in it, has no seed method, so the run's seed does not reach it. "
                "Runs may not repeat, and copies that seed themselves alike play the same episodes. Give it a method "
                "seed(self, seed).",
                stacklevel=1,
            )
        first = self.env.reset()
        if self._step_type(first, "reset") == _LAST:
            raise DataError(f"The reset() of {self._name} gave a last step. It must start an episode.")
        return self._observation(first), {}

    def step(self, action: Nest) -> tuple[Nest, float, bool, bool, Columns]:
        """Acts, and returns the observation, the reward, whether the episode terminated or was truncated, and `info`.

        Args:
            action: A value of `action_space`.
        """
        leaves = [self._as_specified(spaces.pick(action, path), spec) for path, spec in self._action_leaves]
        step = self.env.step(nests.unflatten_as(self._action_spec, leaves))
        # The reward comes first, since TF-Agents gives an array of rewards an array of step types.
        if (reward := as_number(given := getattr(step, "reward", None))) is None and given is not None:
            raise DataError(
                f"The reward of {self._name} must be one number, not {given!r:.100}. Combine its parts in a "
                "wrapper. To limit a part instead, return it from get_info() and name it in constraints."
            )
        if (kind := self._step_type(step, "step")) == _FIRST:
            raise DataError(
                f"The step() of {self._name} began a new episode, though no last step had ended the one before. End "
                "each with termination() or truncation(), and let reset() clear any flag that says it has ended."
            )
        if reward is None or (discount := as_number(step.discount)) is None or not 0 <= discount <= 1:
            raise DataError(
                f"Each step of {self._name} needs a reward, and one discount from 0 to 1. It gave the reward "
                f"{step.reward!r:.60} and the discount {step.discount!r:.60}."
            )
        if kind == _MID and discount != 1 and not self._ignore_discount:
            raise _discount_error(self._name, discount)
        is_last, info = kind == _LAST, self._info()
        if self._may_lack_mask and MASK_KEY in info:
            raise DataError(
                f"The get_info() of {self._name} has an {MASK_KEY}, but it tells only of the last step, so an "
                "episode's first action would have none. Move the mask into the observation. To ignore it, pass "
                f"{WRAPPER}(env, action_mask=False)."
            )
        return self._observation(step), reward, is_last and discount == 0, is_last and discount > 0, info

    def render(self) -> Nest:
        """Returns the environment's picture of itself, as an RGB array."""
        if not callable(render := getattr(self.env, "render", None)):
            raise NotImplementedError(f"{self._name} has no render method.")
        return self._unbatched(render(mode="rgb_array") if "mode" in inspect.signature(render).parameters else render())

    def close(self) -> None:
        """Closes the environment."""
        if callable(close := getattr(self.env, "close", None)):
            close()

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        """Sets an attribute of the environment, beneath any of TF-Agents' wrappers, and returns whether it did.

        Args:
            name: The attribute.
            value: Its new value.
            force: Whether to set it even if the environment does not have it yet.
        """
        holder: Nest = self.env
        while name not in dir(holder) and callable(getattr(holder, "wrapped_env", None)):
            holder = holder.wrapped_env()
        if is_set := force or hasattr(holder, name):
            setattr(holder, name, value)
        return is_set

    def __getattr__(self, name: str) -> Nest:
        if name.startswith("_") or "env" not in vars(self):  # While it is unpickled, it has no `env`.
            raise AttributeError(name)
        return getattr(self.env, name)

    def __str__(self) -> str:
        return f"<{type(self).__name__}<{self._name}>>"

    def _step_type(self, step: Nest, method: str) -> float | None:
        kind = as_number(step.step_type) if all(hasattr(step, field) for field in _FIELDS) else None
        if kind not in (_FIRST, _MID, _LAST):
            raise DataError(f"The {method}() of {self._name} must return one TimeStep, not {step!r:.100}.")
        return kind

    def _as_specified(self, action: Nest, spec: Nest) -> Nest:
        array = np.array(action, spec.dtype).reshape((1,) * self._is_batched + tuple(spec.shape))
        return array[()] if array.dtype.kind in "iu" else array  # An integer may be used as a dict's key.

    def _unbatched(self, nest: Nest) -> Nest:
        if not self._is_batched:
            return nest
        return nests.map_leaves(lambda leaf: leaf[0] if np.shape(leaf)[:1] == (1,) else leaf, nest)

    def _info(self) -> Columns:
        try:
            info = with_dicts(self._unbatched(self.env.get_info())) if self._has_info else None  # type: ignore[attr-defined]
        except NotImplementedError:
            self._has_info, info = False, None
        return info if isinstance(info, dict) else {} if info is None else {"info": info}

    def _observation(self, step: Nest) -> Nest:
        """A checked copy, since the environment may write its next observation over this one."""
        checked = self._checker(with_dicts(self._unbatched(step.observation)), f"{self._name}'s observation", 0)
        copies = (
            spaces.pick(checked, path)[()] if isinstance(leaf, Discrete) else spaces.pick(checked, path).copy()
            for path, leaf in self._checker.leaves
        )
        obs = spaces.pack(self._checker.space, copies)
        if self._mask_key is None:
            return self._beside_mask(obs, tuple) if self._renamed else obs
        parts = obs if isinstance(obs, dict) else dict(enumerate(obs))
        mask = np.arange(self._choices) < obs[NUM_ARMS] if self._counts_arms else np.ravel(parts[self._mask_key])
        if ((mask != 0) & (mask != 1)).any():
            raise DataError(
                f"{self._name}'s observation[{self._mask_key!r}] is taken for an action mask, so it must hold 1 for "
                f"each action that is allowed and 0 for the others, not {mask}. If it is no mask, pass "
                f"{WRAPPER}(env, action_mask=False)."
            )
        return self._beside_mask(parts, tuple) | {MASK_KEY: mask.astype(np.int8)}

    def _beside_mask(self, parts: Mapping[str | int, Nest], as_tuple: Callable[[list[Nest]], Nest]) -> Columns:
        """The parts of an observation, or of its space, other than the mask, under the names that a policy sees."""
        rest = {self._renamed.get(key, key): part for key, part in parts.items() if key != self._mask_key}
        if not isinstance(self._mask_key, int):
            return {str(key): part for key, part in rest.items()}
        return {"observation": as_tuple(list(rest.values())) if len(rest) > 1 else next(iter(rest.values()))}


def _check_kind(env: object) -> None:
    name = type(env).__name__
    if not gives_time_steps(env):
        raise ConfigError(
            f"TimeStepEnv takes an object with the methods observation_spec, action_spec, reset and step, not {env!r}."
        )
    if any(hasattr(getattr(spec, "dtype", None), "as_numpy_dtype") for spec in nests.flatten(env.action_spec())):
        raise ConfigError(
            f"{name} has specs of tensors, as a TFEnvironment does, and tfrl needs those of arrays. If it is a "
            "TFPyEnvironment, pass the PyEnvironment that you gave it. If it is written in TensorFlow ops, make it a "
            "tfrl.envs.TensorEnv."
        )
    if getattr(env, "batched", False) and (size := getattr(env, "batch_size", None)) != 1:
        raise ConfigError(
            f"{name} is a batch of {size} environments, and tfrl makes its own batches. Pass a function that makes "
            f'one environment, or a batch of 1, and set num_envs={size}. With gym_env_vectorize_mode="async", each '
            "gets a process."
        )


def _seed(env: object, seed: int) -> bool:
    """Seeds `env`, and returns whether it could."""
    for owner in (env, getattr(getattr(env, "task", None), "random", None)):  # The second is dm_control's generator.
        if callable(method := getattr(owner, "seed", None)):
            with contextlib.suppress(NotImplementedError):
                method(seed)
                return True
    return False


def _discount_error(name: str, discount: float) -> DataError:
    advice = (
        "If nothing after that step should count, end the episode there with termination(). To learn across it"
        if discount == 0
        else f"Give it a discount of 1 and multiply gamma by {discount:g}. To leave it as it is, set that gamma and"
    )
    return DataError(
        f"{name} gave a discount of {discount:g} before the episode's end, but tfrl discounts every step alike, by "
        f"gamma. {advice} pass {WRAPPER}(env, ignore_discount=True)."
    )

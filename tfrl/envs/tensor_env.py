"""`TensorEnv`, an environment written as pure tensor functions, and its wrapper as a Gymnasium environment."""

import abc
import pkgutil
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfrl import nests
from tfrl.envs.registration import TENSOR_ENVS
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Nest
from tfrl.spaces import Leaf


class TensorEnv(abc.ABC):
    """An environment written in TensorFlow ops, which compiles into one program with the policy.

    Subclass it, set the spaces, and write `reset` and `step` for N copies at once. They are traced, so they use
    TensorFlow ops only and keep nothing on `self`. Whatever changes is in `state`, any nest of `[N, ...]` tensors.
    Whatever is random comes from `seed`. tfrl starts new episodes and applies the time limit.

    Attributes:
        observation_space: The space of one environment's observation, without the batch axis.
        action_space: The space of one environment's action.
        max_episode_steps: Episodes are truncated after this many steps. None: there is no limit.
        render_fps: The frame rate, for an environment that defines `render`.

    Example:
        ```python
        class Thermostat(tfrl.envs.TensorEnv):
            observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))  # Degrees.
            action_space = gymnasium.spaces.Box(-1, 1, (1,))
            max_episode_steps = 50

            def reset(self, num_envs, seed):
                degrees = tf.random.stateless_uniform([num_envs, 1], seed, 10, 30)
                return degrees, degrees

            def step(self, state, actions, seed):
                degrees = state + actions
                rewards = -tf.abs(degrees[:, 0] - 21)
                return degrees, degrees, rewards, tf.zeros_like(rewards, tf.bool)


        ppo = tfrl.PPO(Thermostat(), num_envs=64).learn(100_000)
        ```
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_episode_steps: int | None = None
    render_fps: int = 30

    @abc.abstractmethod
    def reset(self, num_envs: int, seed: tf.Tensor) -> tuple[Nest, Nest]:
        """Starts an episode in each of N environments.

        Args:
            num_envs: N.
            seed: An int32 `[2]` tensor for `tf.random.stateless_*`, which is new on every call.

        Returns:
            `(state, obs)`. `obs` is `[N, ...]`, with the dtype and the nesting of `observation_space`.
        """

    @abc.abstractmethod
    def step(self, state: Nest, actions: Nest, seed: tf.Tensor) -> tuple[Nest, Nest, tf.Tensor, tf.Tensor]:
        """Takes one step in each environment.

        Args:
            state: What `reset` or the last step returned.
            actions: `[N, ...]`, in the terms of `action_space`.
            seed: An int32 `[2]` tensor for `tf.random.stateless_*`, which is new on every call.

        Returns:
            `(state, obs, rewards, terminateds)`. The state keeps its shapes and dtypes. `rewards` is float32 `[N]`, and
                `terminateds` is bool `[N]`.
        """

    def render(self, state: Nest) -> np.ndarray:
        """Draws one environment. Define it if you want videos.

        Args:
            state: That environment's state, as NumPy arrays without the batch axis.

        Returns:
            A uint8 picture, `[H, W, 3]`.
        """
        raise NotImplementedError

    def as_gymnasium(self, render_mode: str | None = None) -> "GymnasiumView":
        """Gives one copy as an ordinary Gymnasium environment, with the time limit.

        Args:
            render_mode: None, or "rgb_array" if `render` is defined.
        """
        return GymnasiumView(self, render_mode, self.max_episode_steps)


class GymnasiumView(gymnasium.Env):
    """Steps a `TensorEnv` with a batch of one, as an ordinary Gymnasium environment.

    Args:
        tensor_env: The environment, or a built-in one's name as "module:Class".
        render_mode: None, or "rgb_array" if it defines `render`.
        time_limit: Episodes are truncated after this many steps. None for no limit.
    """

    # gymnasium.make reads this before there is an instance, to offer "human" on top of "rgb_array".
    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}

    def __init__(
        self, tensor_env: TensorEnv | str, render_mode: str | None = None, time_limit: int | None = None
    ) -> None:
        # `env_config` reaches this argument, also from a checkpoint, which must not be able to name code to run.
        if isinstance(tensor_env, str) and tensor_env not in TENSOR_ENVS.values():
            raise ConfigError(f"{tensor_env!r} is no built-in tensor environment. Pass a TensorEnv object.")
        env: TensorEnv = pkgutil.resolve_name(tensor_env)() if isinstance(tensor_env, str) else tensor_env
        modes = [] if type(env).render is TensorEnv.render else ["rgb_array"]
        if render_mode is not None and render_mode not in modes:
            remedy = "Use 'rgb_array'." if modes else "Give it a render(state) method and use 'rgb_array'."
            raise ConfigError(f"{type(env).__name__} has no render_mode {render_mode!r}. {remedy}")
        self.tensor_env = env
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.render_mode = render_mode
        self.metadata = {"render_modes": modes, "render_fps": env.render_fps}
        self._time_limit = time_limit
        self._state: Nest = None
        self._steps = 0
        self._compiled_step: Callable[..., Nest] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict]:
        if options:
            raise ConfigError(f"A tensor environment takes no reset options, but got {sorted(options)}.")
        super().reset(seed=seed)
        self._state, obs = self.tensor_env.reset(1, self._next_seed())  # Too rare to repay a trace.
        self._steps = 0
        return _map_leaves(_unbatch, self.observation_space, obs), {}

    def step(self, action: Nest) -> tuple[Nest, float, bool, bool, dict]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        inputs = self._state, _map_leaves(_batch_action, self.action_space, action), self._next_seed()
        if self._compiled_step is None:
            self._compiled_step = _compile(self.tensor_env.step, inputs)
        self._state, obs, rewards, terminateds = self._compiled_step(*inputs)
        self._steps += 1
        truncated = self._time_limit is not None and self._steps >= self._time_limit
        obs = _map_leaves(_unbatch, self.observation_space, obs)
        return obs, float(rewards.numpy()[0]), bool(terminateds.numpy()[0]), truncated, {}

    def render(self) -> Nest:
        if self.render_mode is None:
            return None
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before render().")
        return self.tensor_env.render(nests.map_leaves(lambda leaf: leaf.numpy()[0], self._state))

    def _next_seed(self) -> tf.Tensor:
        return tf.constant(self.np_random.integers(2**31, size=2, dtype=np.int32))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled_step": None}  # A graph cannot be pickled; a copy traces its own.


def _compile(step: Callable[..., Nest], inputs: tuple[Nest, ...]) -> Callable[..., Nest]:
    """Traces `step` under XLA, where it takes a third of the time, unless it has an op that XLA lacks."""
    compiled = tf.function(step, jit_compile=True).get_concrete_function(*inputs)
    try:
        compiled(*inputs)  # XLA compiles on the first call. The step is pure, so a spare call is harmless.
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
        return tf.function(step).get_concrete_function(*inputs)
    return compiled


def _map_leaves(function: Callable[..., Nest], space: gymnasium.Space, value: Nest) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: _map_leaves(function, part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_map_leaves(function, part, item) for part, item in zip(space, value, strict=True))
    return function(space, value)


def _batch_action(space: Leaf, action: Nest) -> tf.Tensor:
    array = np.asarray(action, space.dtype)
    # What lies beyond a Box's bounds is the environment's to clip, as it is in Gymnasium's own.
    if array.shape != space.shape or not (isinstance(space, spaces.Box) or action in space):
        raise DataError(f"The action {action!r} is not in {space}.")
    return tf.constant(array[None])


def _unbatch(space: Leaf, obs: tf.Tensor) -> Nest:
    array, shape = obs.numpy(), (1, *(space.shape or ()))
    if array.shape != shape or array.dtype != space.dtype:
        raise DataError(
            f"For one environment, an observation in {space} is {space.dtype} {shape}, "
            f"but the tensor environment gave {array.dtype} {array.shape}."
        )
    return array[0] if isinstance(space, spaces.Discrete) else array[0, ...]

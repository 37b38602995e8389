"""`Actor`: from raw observations to actions. Sampling, `compute_actions` and exports share its one `act`."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.data.costs import IS_GREEDY
from tfrl.data.sample_batch import STATE_COLUMNS
from tfrl.errors import ConfigError
from tfrl.exploration.base import Draw, Exploration, choose, num_rows
from tfrl.exploration.greedy_spells import GreedySpells
from tfrl.graph import packing, seeds
from tfrl.graph.compilation import Compiler
from tfrl.graph.kernels import Unsupported
from tfrl.graph.numpy_function import NumpyFunction, SplitFunction
from tfrl.models.distributions import ActionDistribution
from tfrl.models.layers import layers_in
from tfrl.models.rl_module import one_value_each
from tfrl.nests import Columns, Nest
from tfrl.policy.hooks import Function
from tfrl.policy.network import PolicyNetwork, model_columns
from tfrl.spaces.checks import check_state

# [the model's state, the exploration's], each a list of [N, ...]: what a runner carries through an episode.
Carry: TypeAlias = list[list[Nest]]

_OF_THE_ENVIRONMENT = {"obs", "new_obs", "rewards", "terminateds", "truncateds", "loss_mask"}


class Actor:
    """Chooses a policy's actions. `stream` seeds the exploration, and `extra_columns` is `extra_action_out_fn`."""

    exploration: Exploration
    spells: GreedySpells | None = None  # With constraints. Their state is carried after the exploration's.

    def __init__(
        self,
        codec: Codec,
        network: PolicyNetwork,
        compiler: Compiler,
        stream: tf.Variable,
        initial_state: Callable[[], list[np.ndarray]],
        extra_columns: Function | None,
    ) -> None:
        self.codec, self.stream = codec, stream
        self._network, self._compiler = network, compiler
        self._initial_state, self._extra_columns = initial_state, extra_columns

    # Tensor functions.

    def distribution(self, obs: Nest, state: list[tf.Tensor], explore: bool) -> ActionDistribution:
        return self._network.forward(self.codec.encode_step(obs, state), explore)[0]

    def act(
        self,
        obs: Nest,
        state: list[tf.Tensor],
        explore: bool,
        noise: Sequence[tf.Tensor] = (),
        lean: bool = False,
        seed: tf.Tensor | None = None,
        is_greedy: tf.Tensor | None = None,
    ) -> tuple[Columns, list[tf.Tensor]]:
        """One step for raw `obs` [B, ...]: (columns in the environment's terms, the exploration's next state).

        `state` is the model's and `noise` the exploration's. A `lean` step leaves out values that can be deferred.
        By default the `seed` is the stream's next. `is_greedy` [B] marks the rows that are in a greedy spell.
        """
        codec, has_extra = self.codec, self._extra_columns is not None
        defers = lean and self._network.defers_values
        batch = codec.encode_step(obs, state)
        # Each variable that a call captures costs time, even if nothing uses what it gives.
        with seeds.acting_from(self.stream) if explore else contextlib.nullcontext():
            dist, out = self._network.forward(
                batch, explore, skip_critic=defers and not has_extra, with_output=has_extra
            )
        if explore:
            seed = seeds.advance(self.stream) if seed is None else seed
            draw = self.exploration.explore_or_warm_up(dist, list(noise), seed)
            if self.spells is not None and is_greedy is not None:
                draw = self.spells.overruled(draw, dist, is_greedy)
        else:
            best = dist.mode()
            draw = Draw(best, tf.zeros([num_rows(best)]) if codec.is_discrete else None, noise)
        actions, unclipped = codec.decode_actions(draw.actions)
        given = {} if isinstance(out, list | tuple) else model_columns(out)
        columns = {"actions": actions}
        if not codec.is_discrete:
            columns["sampled_actions"] = unclipped
        if draw.logp is not None:
            columns["action_logp"] = draw.logp
            if codec.is_discrete:
                columns["action_prob"] = tf.exp(draw.logp)
        if dist.inputs is not None:
            columns["action_dist_inputs"] = dist.inputs
        if "vf_preds" in given:
            columns["vf_preds"] = one_value_each(given["vf_preds"])
        if state:
            columns["state_out"] = nests.flatten(given["state_out"])
        if self._extra_columns is not None:
            batch["actions"] = draw.actions
            extra = self._extra_columns(batch, out)
            if not isinstance(extra, Mapping):
                raise ConfigError(f"extra_action_out_fn must return a dict of columns, not {extra!r}.")
            columns |= nests.map_leaves(tf.convert_to_tensor, dict(extra))
        if defers:
            columns.pop("vf_preds", None)
        return columns, list(draw.state)

    def initial_carry(self, num_envs: int) -> Carry:
        of_spells = [] if self.spells is None else [self.spells.initial_state()]
        parts = (self._initial_state(), [*self.exploration.initial_state(), *of_spells])
        return [[tf.repeat(tf.constant(each)[None], num_envs, 0) for each in part] for part in parts]

    def step(
        self, obs: Nest, carry: Carry, starts: tf.Tensor, explore: bool, seed: tf.Tensor | None = None
    ) -> tuple[Columns, Carry]:
        """`act` as a runner needs it: `carry` restarts where `starts` [N] is true. Gives (columns, the next carry)."""
        state, noise = choose(starts, self.initial_carry(starts.shape[0]), carry)
        if self.spells is None:
            columns, noise = self.act(obs, state, explore, noise, True, seed)
        else:
            is_greedy, left = tf.ones_like(starts), noise.pop()
            if explore:
                seed = seeds.advance(self.stream) if seed is None else seed
                is_greedy, left = self.spells.advance(left, seed)
            columns, noise = self.act(obs, state, explore, noise, True, seed, is_greedy)
            columns[IS_GREEDY], noise = is_greedy, [*noise, left]
        if self._extra_columns is not None:
            columns = _recordable(columns, starts.shape[0])
        if state:
            columns["state_in"] = state
        return columns, [columns.get("state_out", []), noise]

    # From NumPy to NumPy.

    def first_carry(self, num_envs: int) -> Carry:
        """`initial_carry`, as arrays."""
        with self._compiler.device.scope():
            return nests.map_leaves(np.asarray, self.initial_carry(num_envs))

    def stepper(self, explore: bool, obs: Nest, carry: Carry, num_steps: int = 1, waits: bool = True) -> SplitFunction:
        """`step` for one sample of at least `num_steps`, with arguments like these. It may keep the present variables.

        `call(obs, carry, starts)` gives ((actions, the next carry), a note), and `finish` the other columns. Unless it
        `waits` with them, the note is those columns, as `packing.pack` gives them.
        """

        def step(seed: tf.Tensor | None, obs: Nest, carry: Carry, starts: tf.Tensor) -> tuple[Nest, Columns]:
            columns, carry = self.step(obs, carry, starts, explore, seed)
            return (columns.pop("actions"), carry), columns

        def at_once(*args: Nest) -> tuple[Nest, Columns]:
            first, columns = step(*args)
            return first, packing.pack(columns, 1)

        def lighten() -> NumpyFunction | None:
            function = step if waits else lambda *args: (at_once(*args), {})
            try:
                with compiler.device.scope():
                    return NumpyFunction(compiler, key, function, obs, carry, np.ones(num_envs, bool))
            except Unsupported as reason:
                logging.getLogger("tfrl").debug("Acting calls TensorFlow at each step, since %s.", reason)
                return None

        compiler, num_envs = self._compiler, len(nests.flatten(obs)[0])
        key = ("step", explore, waits, *[leaf.shape for leaf in nests.flatten(obs)])
        if compiler.mode != "auto" or compiler.is_eager or not (light := compiler.derived(key, lighten)):
            call = compiler.repeated(("step", explore), functools.partial(at_once, None), self._has_unchecked_ids)
            return SplitFunction(call, _unpacked)
        with compiler.device.scope():
            split = light.bound(seeds.taken(self.stream, num_steps) if explore else itertools.repeat((0, 0)))
        return split if waits else SplitFunction(lambda *args: split.call(*args)[0], _unpacked)

    @functools.cached_property
    def _has_unchecked_ids(self) -> bool:
        """Whether the model has a plain Keras `Embedding`. XLA would clip an id beyond it, where a graph raises."""
        return any(type(layer) is keras.layers.Embedding for layer in layers_in(self._network.model))

    def checked(self, obs: Nest, state: Sequence[Nest] | None) -> tuple[Nest, list[np.ndarray]]:
        """A caller's (obs, state) as arrays with one leading axis. No state means the start of an episode."""
        obs, initial = self.codec.check_obs(obs), self._network.initial_state
        if state is None or not len(state):
            return obs, [np.repeat(part[None], len(nests.flatten(obs)[0]), 0) for part in initial]
        return obs, check_state(state, initial, "state", len(nests.flatten(obs)[0]))

    def compute_actions(self, obs: Nest, state: Sequence[Nest] | None, explore: bool) -> Columns:
        def act(obs: Nest, state: list[tf.Tensor]) -> Columns:
            return self.act(obs, state, explore)[0]

        return self._compiler.run(("act", explore), act, *self.checked(obs, state), free_axes=1)

    def log_likelihoods(self, actions: Nest, obs: Nest, state: Sequence[Nest] | None) -> np.ndarray:
        def logp(actions: Nest, obs: Nest, state: list[tf.Tensor]) -> tf.Tensor:
            return self.distribution(obs, state, explore=True).logp(self.codec.encode_actions(actions))

        obs, state = self.checked(obs, state)
        actions = self.codec.check_batch({"sampled_actions": actions, "obs": obs})["sampled_actions"]
        return self._compiler.run("logp", logp, actions, obs, state, free_axes=1)


def _recordable(columns: Columns, rows: int) -> Columns:
    """The columns of a step with `extra_action_out_fn`, as a fragment can hold them."""
    for name in _OF_THE_ENVIRONMENT & columns.keys():
        raise ConfigError(f"extra_action_out_fn gives {name!r}, which is the environment's column. Rename it.")
    for (key, *_), leaf in nests.with_paths(columns):
        if not leaf.shape[:1].is_compatible_with([rows]):
            raise ConfigError(f"extra_action_out_fn must give {key!r} a row for each of {rows}, not {leaf.shape}.")
    return {name: each if name in STATE_COLUMNS else _with_tuples(each) for name, each in columns.items()}


def _with_tuples(nest: Nest) -> Nest:
    """Turns a nest's lists into tuples, since a batch would take a list for the rows of one column."""
    return nests.traverse(lambda part: tuple(map(_with_tuples, part)) if isinstance(part, list) else None, nest)


def _unpacked(steps: Sequence[Columns]) -> Columns:
    return packing.unpack(nests.stack(steps))

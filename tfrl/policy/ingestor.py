"""`Ingestor`: what happens to a time-major fragment [T, N, ...] between sampling and learning."""

import collections
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.data.costs import COSTS, IS_GREEDY
from tfrl.data.sample_batch import GLOBAL_STATES, SampleBatch, has_unflagged_episodes
from tfrl.errors import ConfigError, DataError
from tfrl.graph.compilation import Compiler
from tfrl.nests import Columns, Nest
from tfrl.policy.clock import Clock
from tfrl.policy.hooks import Function
from tfrl.policy.layouts import leading_axes

# What was recorded stays in the environment's terms, whatever a hook does to its encoded form.
_KEPT = {"obs", "new_obs", "actions", "sampled_actions", "action_mask", "new_action_mask", "loss_mask"}
_KEPT |= {"terminateds", "truncateds", "state_in", "state_out", *GLOBAL_STATES.values()}
_RARE_FROM_STEPS = 64  # Sampling as many takes far longer than XLA could save here.


class Ingestor:
    """Counts new experience once, in the clock and the normalisers, and postprocesses it.

    `annotate` gives the columns that the model and the exploration add to an encoded fragment. Whoever brings
    fragments also keeps their `returns` [N], each environment's running return, or None at a fresh start.
    """

    def __init__(
        self,
        codec: Codec,
        compiler: Compiler,
        clock: Clock,
        clip_rewards: bool | float | None,
        annotate: Callable[[SampleBatch], Columns],
        postprocess_fn: Function | None,
    ) -> None:
        self._codec, self._compiler, self._clock = codec, compiler, clock
        self._clip_rewards, self._annotate, self._postprocess_fn = clip_rewards, annotate, postprocess_fn

    # Tensor functions.

    def count(self, raw: Columns, returns: tf.Tensor, steps: tf.Tensor | None = None) -> tf.Tensor:
        """Gives the next `returns`. The clock moves by `steps`, by default the fragment's real rows."""
        codec = self._codec
        steps = tf.reduce_sum(tf.cast(raw["loss_mask"], tf.int64)) if steps is None else steps
        if raw and codec.constraints is not None:  # First, since it may refuse the fragment.
            codec.constraints.observe(SampleBatch(raw, **self._clipped(raw)), self._clock.timestep + steps)
        codec.note_experience()
        if raw and codec.obs_normalizer is not None:
            codec.obs_normalizer.observe(SampleBatch(raw))
        if raw and codec.reward_normalizer is not None:
            returns = codec.reward_normalizer.observe(SampleBatch(raw, **self._clipped(raw)), returns)
        self._clock.advance(steps)
        return returns

    def added_columns(self, raw: Columns) -> Columns:
        """The columns that postprocessing adds, and the rewards if anything changes them."""
        rewards = self._clipped(raw)
        seen = self._codec.encode(raw | rewards)
        fragment = seen.copy()
        fragment.update(self._annotate(seen.copy()))
        if self._postprocess_fn is not None:
            returned = self._postprocess_fn(fragment.copy())
            if not isinstance(returned, Mapping):
                raise ConfigError(f"postprocess_fn must return the batch, not {returned!r}.")
            fragment.update(returned)
        # A batch that is postprocessed again gets its derived columns anew.
        added = {name: each for name, each in fragment.items() if each is not seen.get(name) and name not in _KEPT}
        for name, column in added.items():
            for leaf in nests.flatten(column):
                shape = tf.convert_to_tensor(leaf).shape
                if not shape[:2].is_compatible_with(raw["loss_mask"].shape):
                    raise ConfigError(f"postprocess_fn gave {name!r} the shape {shape}; it must start with [T, N].")
        if "rewards" in added:
            added["rewards"] = self._codec.decode_rewards(added["rewards"], raw)
        return rewards | added

    def count_and_add(self, raw: Columns, returns: tf.Tensor) -> tuple[Columns, tf.Tensor]:
        returns = self.count(raw, returns)
        return self.added_columns(raw), returns

    def _clipped(self, raw: Columns) -> Columns:
        if not (limit := self._clip_rewards) or "rewards" not in raw:
            return {}
        return {
            "rewards": tf.sign(raw["rewards"]) if limit is True else tf.clip_by_value(raw["rewards"], -limit, limit)
        }

    # From NumPy to NumPy. `returns` get a leading axis of 1, since that is the axis whose size a trace leaves free.

    def ingest(
        self, raw: Columns, returns: np.ndarray | None, is_usual: bool = False, steps: int | None = None
    ) -> tuple[Columns, np.ndarray]:
        """`count_and_add`, with `steps` as in `count`. A fragment of the usual shape is worth a trace of its own."""

        def run(raw: Columns, returns: tf.Tensor, *steps: tf.Tensor) -> tuple[Columns, tf.Tensor]:
            returns = self.count(raw, returns[0], *(each[0] for each in steps))
            return self.added_columns(raw), returns

        args = raw, carried(returns, raw["loss_mask"].shape[1])[None], *([] if steps is None else [np.array([steps])])
        is_rare = raw["loss_mask"].size >= _RARE_FROM_STEPS
        return self._compiler.run(("ingest", *raw), run, *args, free_axes=0 if is_usual else 1, is_rare=is_rare)

    def ingest_counts(self, counted: Columns, returns: np.ndarray | None, steps: int) -> np.ndarray:
        """`count` alone, for a fragment that is postprocessed elsewhere. It needs only the `counted_columns`."""

        def run(counted: Columns, returns: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
            return self.count(counted, returns[0], steps[0])

        returns = carried(returns, counted["loss_mask"].shape[1] if counted else 0)[None]
        return self._compiler.run(("count", *counted), run, counted, returns, np.array([steps]), free_axes=1)

    def counted_columns(self, raw: Columns) -> Columns:
        """Those that the normalisers and the constraints read."""
        codec = self._codec
        names = [*codec.obs_normalizer.columns, "loss_mask"] if codec.obs_normalizer else []
        if codec.reward_normalizer or codec.constraints:
            names += ["rewards", "terminateds", "truncateds", "loss_mask"]
        names += [name for name in (COSTS, IS_GREEDY) if name in raw and codec.constraints]
        return dict(zip(names, map(SampleBatch(raw).__getitem__, names), strict=True))

    def postprocess(self, raw: Columns) -> Columns:
        return self._compiler.run(("postprocess", *raw), self.added_columns, raw, free_axes=2)

    def commit(self) -> None:
        """Lets the observations that were counted take effect."""
        if (normalizer := self._codec.obs_normalizer) is not None:
            self._compiler.run("commit", lambda: normalizer.commit() or ())  # type: ignore[func-returns-value]

    def on_trajectory(self, batch: Mapping[str, Nest], add: Callable[[Columns, Hashable], Columns]) -> SampleBatch:
        """A caller's trajectory [T, ...] or fragment [T, N, ...], with the columns that `add` gives for it.

        Rows with an `episode_id` may interleave. `add` then gets each episode's apart, and that id, else None.
        """
        batch = SampleBatch(batch, **self._codec.cost_columns(SampleBatch(batch)))
        is_single = leading_axes(batch) == 1 and not ("rewards" in batch and np.ndim(batch["rewards"]) == 2)
        columns = self._codec.check_batch(SampleBatch(batch), 1 if is_single else 2)
        if is_single:
            columns = nests.map_leaves(lambda leaf: leaf[:, None], columns)
        shape = nests.flatten(columns)[0].shape[:2]
        flags = {"terminateds": False, "truncateds": False, "loss_mask": True}
        fragment = {name: np.full(shape, value) for name, value in flags.items()} | columns
        if "episode_id" in batch and np.shape(batch["episode_id"]) != shape[: 1 if is_single else 2]:
            raise DataError(f"episode_id must hold one id for each row, but has shape {np.shape(batch['episode_id'])}.")
        if is_single:
            added = _by_episode(add, fragment, batch["episode_id"]) if "episode_id" in batch else add(fragment, None)
            return SampleBatch(batch, **nests.map_leaves(lambda leaf: leaf[:, 0], added))
        if has_unflagged_episodes(batch):
            raise DataError("episode_id changes in a fragment [T, N] where no episode has ended. Give it as rows [T].")
        return SampleBatch(batch, **add(fragment, None), loss_mask=fragment["loss_mask"])


def _by_episode(add: Callable[[Columns, Hashable], Columns], fragment: Columns, ids: Iterable[Hashable]) -> Columns:
    places = collections.defaultdict[Hashable, list[int]](list)
    for row, episode in enumerate(np.asarray(ids).tolist()):
        places[episode].append(row)
    added = [add(nests.map_leaves(operator.itemgetter(rows), fragment), episode) for episode, rows in places.items()]
    order = np.argsort(np.concatenate(list(places.values())))
    return nests.map_leaves(lambda *leaves: np.concatenate(leaves)[order], *added)


def carried(returns: np.ndarray | None, num_envs: int) -> np.ndarray:
    """The running returns to go on from."""
    return np.zeros(num_envs, np.float32) if returns is None or len(returns) != num_envs else returns

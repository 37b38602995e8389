"""`CompiledTrainer`: on a tensor environment, the off-policy loop runs many fragments in one compiled call."""

import copy
import functools
import math

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.data.returns import n_step_rows
from tfrl.graph import packing, seeds
from tfrl.nests import Columns, Nest
from tfrl.policy.ingestor import carried
from tfrl.policy.minibatches import DrawnMinibatches
from tfrl.policy.policy import Policy
from tfrl.policy.reports import report
from tfrl.replay import Replay
from tfrl.replay.adders import NStepAdder
from tfrl.replay.table import frame_layout
from tfrl.runners.device_replay import DeviceReplay
from tfrl.runners.replay_kinds import stored_columns
from tfrl.runners.tensor_collector import TensorCollector, has_sound_obs
from tfrl.training.off_policy import OffPolicyTrainer

_MOST_BYTES = 2**29  # Of replay. A GPU must find all of it at once.
_MOST_FRAGMENTS = 1024  # In one call, which Ctrl-C waits for.
_CHECKED, _OUTCOMES = ("obs", "new_obs", "rewards"), ("rewards", "terminateds", "truncateds")


class CompiledTrainer(OffPolicyTrainer):
    """Takes the steps of `OffPolicyTrainer`, up to the end of an iteration, without returning to Python between them.

    It plans the runs of updates beforehand, with the same pacer. Python cannot check each fragment meanwhile, so the
    call stops at one whose values lie beyond those checked so far, and undoes it. If it passes, it is sampled again.

    For what it cannot take, and for a sample that is cut short, that class's own `step` runs, on the same replay.
    """

    _checked: Nest = None  # The least and the greatest of each leaf that `collector.check` has passed.

    def build_replay(self) -> Replay:
        config, parts, leaves = self.config, self.policy.parts, nests.with_paths(self._kind.example_rows())
        if (
            isinstance(self.env_runner_group.collector, TensorCollector)
            and not (config.prioritized_replay or self._kind.keeps_order or parts.compiler.is_eager or parts.replicas)
            and not any(frame_layout(*each) for each in leaves)
            and config.replay_capacity * sum(4 * leaf.size for _, leaf in leaves) <= _MOST_BYTES
        ):
            return DeviceReplay(config.replay_capacity, seeds.derive(config.drawn_seed, 4), parts.device.scope)
        return super().build_replay()

    def step(self) -> None:
        group, replay, adder, (steps, envs) = self.env_runner_group, self.replay, self.adder, self.config.fragment_shape
        wanted = math.ceil(max(0 if group.log.listeners else self.run.steps_to_report, 1) / (steps * envs))
        if (left := self.run.steps_left / (steps * envs)) < wanted:
            wanted = math.floor(left) if self.config.cut_last_sample else math.ceil(left)
        if (
            wanted
            and isinstance(replay, DeviceReplay)
            and type(adder) is NStepAdder
            and isinstance(collector := group.collector, TensorCollector)
            and not (group.listeners or self.policy.parts.compiler.is_eager)
            and type(self.policy).learn_on_batch is Policy.learn_on_batch
        ):
            with self.metrics.log_time(("timers", "sample_and_learn")):
                before = self.env_steps
                while self.env_steps == before:
                    self._run_fragments(collector, replay, adder, min(wanted, self._most_fragments))
        else:
            super().step()

    def _run_fragments(self, collector: TensorCollector, replay: DeviceReplay, adder: NStepAdder, count: int) -> None:
        group, parts = self.env_runner_group, self.policy.parts
        returns = group.running_returns(0, collector.begin(), collector.envs.num_envs)
        if group.restarted or self.env_steps != self._added_until:
            self._add(adder.flush())
        blank = parts.compiler.derived(("blank steps", collector.trace_key), lambda: self._blank_steps(collector))
        if replay.trace_key is None:
            replay.reserve(nests.map_leaves(lambda leaf: leaf[0], blank) | {"discounts": blank["rewards"][0]})
        if self._checked is None:
            self._checked = nests.map_leaves(_no_range, [blank[name] for name in _CHECKED])
        state = {"env": collector.carry, "returns": carried(returns, collector.envs.num_envs)}
        state |= {"position": replay.position, "tail": adder.padded_tail(blank)}
        key = ("loop", collector.trace_key, replay.trace_key, parts.learner.trace_key)
        loop, collector.carry = functools.partial(self._loop, collector, replay), None
        out = parts.compiler.run(key, loop, state, np.array(count, np.int32), self._plan(count, adder), self._checked)

        state, done = out["state"], int(out["done"])
        adder.go_on_from(*state["tail"])
        if done:
            self._count(collector, replay, out)
        if done < count:  # It stopped at a fragment that needs a closer look. If that passes, it is sampled again.
            self._checked = self._widened(collector, out["last"])
        collector.carry = state["env"]

    def _count(self, collector: TensorCollector, replay: DeviceReplay, out: Columns) -> None:
        """Tells the parts that live in Python what the call has done."""
        group, parts, size = self.env_runner_group, self.policy.parts, math.prod(self.config.fragment_shape)
        state, done = out["state"], int(out["done"])
        stored = replay.count(int(state["position"]))
        rewards, terminateds, truncateds = (each[:done].reshape(-1, each.shape[-1]) for each in out["outcomes"])
        episodes = collector.tracker.update(rewards, terminateds, truncateds, np.ones_like(terminateds))
        self._pacer.earn(self.env_steps, self.env_steps + done * size)
        self._pacer.pay(updates := int(out["updates"]))
        self._added_until = self.env_steps + done * size
        group.count_fused(done * size, episodes, state["returns"])
        if updates:
            parts.learner.show(rows := replay.rows(slice(-max(stored, 1), None)))
            self._value_watch.note(rows)
            result = report({"stats": _means(out["stats"])}, updates * self._kind.batch_rows)
            self.metrics.aggregate([result["learner_stats"]], key="learners")

    def _blank_steps(self, collector: TensorCollector) -> Columns:
        """One step [1, N, ...] of zeros, with each column that replay is to store."""

        def steps(carry: Columns) -> Columns:
            raw = collector.unroll(carry, 1)[0]
            return _stored(raw | self.policy.parts.ingestor.added_columns(raw))

        specs = self.policy.parts.compiler.trace(steps, collector.carry).structured_outputs
        return nests.map_leaves(lambda leaf: np.zeros(leaf.shape, leaf.dtype.as_numpy_dtype), specs)

    def _plan(self, count: int, adder: NStepAdder) -> np.ndarray:
        """[fragments, lengths]: how many runs of updates of each length follow each fragment."""
        (steps, envs), pacer, lengths = self.config.fragment_shape, copy.copy(self._pacer), self._lengths
        plan = np.zeros((self._most_fragments, len(lengths)), np.int32)
        for index in range(count):
            pacer.earn(self.env_steps + index * steps * envs, self.env_steps + (index + 1) * steps * envs)
            if self.replay.can_sample or adder.num_waiting + (index + 1) * steps >= adder.n:
                for length in pacer.runs(lengths):
                    plan[index, lengths.index(length)] += 1
        return plan

    @property
    def _lengths(self) -> list[int]:
        return sorted(set(self._run_lengths), reverse=True)

    @property
    def _most_fragments(self) -> int:
        steps = self.config.min_sample_timesteps_per_reporting
        return min(max(math.ceil(steps / math.prod(self.config.fragment_shape)), 1), _MOST_FRAGMENTS)

    def _widened(self, collector: TensorCollector, fragment: Columns) -> Nest:
        collector.check(fragment)
        return nests.unflatten_as(
            self._checked,
            list(map(_range_with, nests.flatten(self._checked), nests.flatten([fragment[each] for each in _CHECKED]))),
        )

    # Tensor functions.

    def _loop(
        self, collector: TensorCollector, replay: DeviceReplay, state: Columns, count: Nest, plan: Nest, checked: Nest
    ) -> Columns:
        parts, lengths = self.policy.parts, tf.constant(self._lengths)

        def learn(position: tf.Tensor, updates: tf.Tensor) -> Columns:
            def draw(position: tf.Tensor) -> Columns:
                return replay.draw(self._kind.batch_rows, position, parts.learner.num_updates)

            return parts.learner.run_minibatches({"position": position}, DrawnMinibatches(draw, updates))["stats"]

        collect = parts.compiler.stage(functools.partial(self._collect, collector, replay), state, checked)
        run = parts.compiler.stage(learn, state["position"], count)
        commit = parts.codec.obs_normalizer.commit if parts.codec.obs_normalizer else tuple

        def after_fragment(out: Columns) -> tuple[Columns]:
            state, raw, is_sound = collect.call(out["state"], checked)
            index = out["done"]
            # With `plan[index]`, XLA would take all that the index depends on for constants, and compile at each call.
            ends = tf.cumsum(tf.gather(plan, index)) * tf.cast(is_sound, tf.int32)

            def after_run(number: tf.Tensor, updates: tf.Tensor, sums: Nest) -> tuple[tf.Tensor, tf.Tensor, Nest]:
                length = tf.gather(lengths, tf.reduce_sum(tf.cast(number >= ends, tf.int32)))
                tally = functools.partial(_tally, tf.cast(length, tf.float32))
                return number + 1, updates + length, nests.map_leaves(tally, sums, run.call(state["position"], length))

            totals = tf.while_loop(lambda number, *_: number < ends[-1], after_run, (0, out["updates"], out["stats"]))
            commit()
            outcomes = [
                each.write(index, tf.cast(raw[name], tf.float32))
                for name, each in zip(_OUTCOMES, out["outcomes"], strict=True)
            ]
            counts = {"done": index + tf.cast(is_sound, tf.int32), "is_sound": is_sound, "updates": totals[1]}
            return (counts | {"state": state, "last": raw, "outcomes": outcomes, "stats": totals[2]},)

        raw = _zeros(collect.outputs[1])
        out = {"done": 0, "is_sound": True, "updates": 0, "state": state, "last": raw}
        out["stats"] = nests.map_leaves(lambda leaf: tf.zeros([3, *leaf.shape]), run.outputs)
        out["outcomes"] = [
            tf.TensorArray(tf.float32, plan.shape[0], element_shape=raw["rewards"].shape) for _ in _OUTCOMES
        ]
        (out,) = tf.while_loop(
            lambda out: out["is_sound"] & (out["done"] < count), after_fragment, (out,), parallel_iterations=1
        )
        rewards, *ends = (each.stack() for each in out["outcomes"])
        return out | {"outcomes": [rewards, *(each > 0 for each in ends)]}

    def _collect(
        self, collector: TensorCollector, replay: DeviceReplay, state: Columns, checked: Nest
    ) -> tuple[Columns, Columns, tf.Tensor]:
        """Samples, counts and stores a fragment. Unless all its values are like those `checked`, it has no effect."""
        config, parts = self.config, self.policy.parts
        seed = parts.actor.stream.read_value()
        raw, carry = collector.unroll(state["env"], config.rollout_fragment_length)
        seen = {name: raw[name] for name in _CHECKED}
        pairs = zip(nests.flatten(list(seen.values())), nests.flatten(checked), strict=True)
        is_sound = tf.reduce_all([has_sound_obs(parts.codec, raw), *(_is_within(*pair) for pair in pairs)])
        parts.actor.stream.assign(tf.where(is_sound, parts.actor.stream, seed))
        ingest = parts.compiler.stage(parts.ingestor.count_and_add, raw, state["returns"])
        added, returns = tf.cond(is_sound, lambda: ingest.call(raw, state["returns"]), lambda: _zeros(ingest.outputs))
        steps, live = nests.map_leaves(
            lambda *leaves: tf.concat(leaves, 0), tuple(state["tail"]), (_stored(raw | added), raw["loss_mask"])
        )
        rows, is_whole = n_step_rows(steps, live, config.n_step, config.gamma)
        rows, is_kept = nests.map_leaves(lambda leaf: tf.reshape(leaf, [-1, *leaf.shape[2:]]), (rows, is_whole))
        tail = nests.map_leaves(lambda leaf: leaf[config.rollout_fragment_length :], (steps, live & ~is_whole))
        new = {"env": carry, "returns": returns, "tail": tail}
        new["position"] = replay.store(rows, is_kept & is_sound, state["position"])
        return (
            nests.map_leaves(lambda *both: tf.where(is_sound, *both), new, state),
            seen | {name: raw[name] for name in _OUTCOMES},
            is_sound,
        )


def _stored(fragment: Columns) -> Columns:
    return {name: column for name, column in stored_columns(fragment).items() if name != "loss_mask"}


def _zeros(outputs: Nest) -> Nest:
    return nests.map_leaves(lambda leaf: tf.zeros(leaf.shape, leaf.dtype), outputs)


def _no_range(leaf: np.ndarray) -> np.ndarray:
    """[2, ...]: the least and the greatest of a leaf [T, N, ...] of which nothing has been checked."""
    return np.stack([np.full(leaf.shape[2:], np.inf), np.full(leaf.shape[2:], -np.inf)])


def _range_with(bounds: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """An id is good only between good ones. A number is refused only if it is many times those before it."""
    low, high = leaf.min((0, 1)).astype(float), leaf.max((0, 1)).astype(float)
    room = 2 * np.maximum(np.maximum(-low, high), 1) if leaf.dtype.kind == "f" else 0
    return np.stack([np.minimum(bounds[0], low - room), np.maximum(bounds[1], high + room)])


def _is_within(leaf: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
    leaf = tf.cast(leaf, tf.float64)
    return tf.reduce_all((leaf >= bounds[0]) & (leaf <= bounds[1]))


def _tally(updates: tf.Tensor, sums: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """[3, S]: the sums of S statistics, the same weighted by updates, and those weights. NaN stands for absent."""
    return sums + tf.where(tf.math.is_nan(values), 0.0, tf.stack([values, updates * values, updates + 0 * values]))


def _means(sums: Columns) -> Columns:
    """From what `_tally` gave to what one run of all those updates would have."""
    with np.errstate(invalid="ignore"):
        stats = {
            name: each[0] if name.startswith("num_") else each[1] / each[2]
            for name, each in packing.unpack(sums).items()
        }
    return {"joined": {}, "rest": stats}

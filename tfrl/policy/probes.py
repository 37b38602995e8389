"""Probes: a policy's outputs on made-up inputs. A checkpoint holds them, so that a load can prove itself.

They catch whatever a policy depends on that is not saved: a constant that `make_model` computes, or changed code. The
inputs are made up, so that a checkpoint gives away no observation.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.codec.samples import sample_observations
from tfrl.data.sample_batch import SampleBatch
from tfrl.models.layers import layers_in, tables_in
from tfrl.models.rl_module import RLModule
from tfrl.nests import Columns, Nest
from tfrl.policy.parts import Parts
from tfrl.storage.state import prefixed, under

_MOST_ROWS, _MOST_BYTES, _MOST_COLUMNS = 32, 2**18, 256
# Raw observations have any size. A model that fails on the large ones still has the small.
_LARGEST = {"small": 1.0, "large": 1e6}
# (the error that is allowed, as a share of the outputs' size; the share of rows that may have more). A GPU multiplies
# in TensorFloat-32, which is as coarse as 16 bits, and so now and then tips a unit that is near its threshold.
_FINE, _COARSE = (1e-3, 0.0), (5e-2, 0.25)
_NUDGE = 1e-6  # A few steps of float32.
_LARGEST_COUNTER = 4096  # Elements of a variable that acting may move.
_MOVED_BY_LEARNING = ("model/", "target/", "optimizer/", "counters/", "timestep")


def record(parts: Parts) -> dict[str, np.ndarray]:
    """Probes a policy, and leaves it as it was. Outputs that are random, or that rounding could tip, become NaN."""
    rng, probes = np.random.default_rng(0), {"is_coarse": np.array(_is_coarse(parts)), "tables": _digest(parts)}
    for size, largest in _LARGEST.items():
        obs = _inputs(parts, rng, largest)
        nudged = nests.map_leaves(lambda leaf: _nudged(leaf, rng), obs)
        with _undisturbed(parts):
            outputs, again = _outputs(parts, obs), _outputs(parts, nudged)
        for name in outputs.keys() & again.keys():
            is_steady = _errors(again[name], outputs[name]) <= _FINE[0] / 10
            probes[f"{size}/outputs/{name}"] = np.where(is_steady[:, None], outputs[name], np.float32("nan"))
        probes |= {f"{size}/inputs/{index}": leaf for index, leaf in enumerate(nests.flatten(obs))}
    return dict(sorted(probes.items()))


def mismatch(parts: Parts, probes: Mapping[str, np.ndarray]) -> str | None:
    """How a policy differs from the one that gave `probes`, as the start of a sentence. None if it does not."""
    if not probes:
        return None
    if not np.array_equal(probes["tables"], _digest(parts)):
        return "A lookup table in its model has other entries"
    is_coarse = probes["is_coarse"] or _is_coarse(parts)
    allowed, spared = _COARSE if is_coarse else _FINE
    like = _inputs(parts, np.random.default_rng(0), 1.0)
    for size in _LARGEST:
        obs = nests.unflatten_as(like, [probes[f"{size}/inputs/{i}"] for i in range(len(nests.flatten(like)))])
        with _undisturbed(parts):
            outputs = _outputs(parts, obs)
        for name, saved in under(f"{size}/outputs", probes).items():
            if name not in outputs and is_coarse:  # A GPU lets an id pass that is out of range.
                continue
            if name not in outputs or outputs[name].shape != saved.shape:
                return f"It no longer gives its output {name}"
            errors = _errors(outputs[name], saved)[np.isfinite(saved).all(1)]
            if (count := np.count_nonzero(~(errors <= allowed))) > spared * len(errors):
                return (
                    f"Its output {name} differs for {count} of {len(errors)} test inputs, by up to {errors.max():.1%}"
                )
    return None


def _is_coarse(parts: Parts) -> bool:
    has_halves = any("16" in layer.compute_dtype for layer in layers_in(parts.network.model) if layer.weights)
    return has_halves or bool(tf.config.get_visible_devices("GPU"))


def _inputs(parts: Parts, rng: np.random.Generator, largest: float) -> Nest:
    codec = parts.codec
    rows = int(np.clip(_MOST_BYTES // max(spaces.nbytes(codec.observation_space), 1), 2, _MOST_ROWS))
    return codec.check_obs(sample_observations(codec, rows, rng, largest))


def _nudged(leaf: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Away from 0, so that an id that is held as a float stays that id."""
    return (leaf * (1 + _NUDGE * rng.random(leaf.shape))).astype(leaf.dtype) if leaf.dtype.kind == "f" else leaf


def _errors(found: np.ndarray, saved: np.ndarray) -> np.ndarray:
    """[B]: each row's largest error, as a share of its size or of a usual row's. Both arrays are [B, K]."""
    sizes = np.nan_to_num(np.abs(saved, dtype=float), posinf=0).max(1)
    with np.errstate(invalid="ignore"):
        return np.abs(found - saved).max(1) / np.maximum(sizes, max(np.median(sizes), 1e-30))


def _outputs(parts: Parts, obs: Nest) -> dict[str, np.ndarray]:
    """Each output [B, K] of each pass that can run on observations alone."""
    codec, network, model = parts.codec, parts.network, parts.network.model
    rows = len(nests.flatten(obs)[0])
    state = [tf.repeat(part[None], rows, 0) for part in network.initial_state]
    actions = nests.map_leaves(tf.constant, spaces.zeros(codec.action_space, rows))

    def acting(batch: SampleBatch, explore: bool) -> Columns:
        dist, out = network.forward(batch, explore)
        found = {name: out[name] for name in ("vf_preds", "state_out") if isinstance(out, Mapping) and name in out}
        if dist.inputs is not None:
            return found | {"action_dist_inputs": dist.inputs}
        # Rounding may tip a discrete mode.
        return found | ({"action_logp": dist.logp(batch["actions"])} if codec.is_discrete else {"mode": dist.mode()})

    passes: dict[str, Callable[[SampleBatch], Columns]] = {"greedy": lambda batch: acting(batch, False)}
    if isinstance(model, RLModule):
        passes["exploring"] = lambda batch: acting(batch, True)
        passes["critic"] = lambda batch: {"values": model.compute_values(batch)}
    if hasattr(model, "q_values") and not state:
        passes["critics"] = lambda batch: {"q_values": model.q_values(batch["obs"], batch["actions"])}
    outputs: dict[str, np.ndarray] = {}
    for name, run in passes.items():
        # A user's model may refuse a made-up input in any way, and that must never cost a checkpoint.
        with contextlib.suppress(Exception), keras.StatelessScope():
            batch = codec.encode_step(nests.map_leaves(tf.constant, obs), state)
            batch["actions"] = codec.encode_actions(actions)
            outputs |= prefixed(name, {key: _as_rows(each, rows) for key, each in run(batch).items()})
    return outputs


def _as_rows(output: Nest, rows: int) -> np.ndarray:
    table = np.hstack([np.asarray(leaf, np.float32).reshape(rows, -1) for leaf in nests.flatten(output)])
    return table[:, :: -(-table.shape[1] // _MOST_COLUMNS)]


def _digest(parts: Parts) -> np.ndarray:
    """Of the model's lookup tables, in which a made-up input would seldom hit an entry."""
    tables = [each.export() for each in tables_in(parts.network.model) if hasattr(each, "export")]
    entries = [sorted(zip(keys.numpy().tolist(), values.numpy().tolist(), strict=True)) for keys, values in tables]
    return np.frombuffer(hashlib.sha256(repr(entries).encode()).digest(), np.uint8)


@contextlib.contextmanager
def _undisturbed(parts: Parts) -> Iterator[None]:
    """Puts back the seeds and counters that a hook moves. `StatelessScope` guards only Keras's own variables."""
    held = [each for name, each in parts.variables.by_name.items() if not name.startswith(_MOVED_BY_LEARNING)]
    small = [each for each in (*held, *parts.layer_state.variables) if each.shape.num_elements() <= _LARGEST_COUNTER]
    before = [each.numpy() for each in small]
    try:
        yield
    finally:
        for variable, value in zip(small, before, strict=True):
            if not np.array_equal(variable.numpy(), value):
                variable.assign(value)

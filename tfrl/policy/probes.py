"""Probes: a policy's outputs on made-up inputs. A checkpoint holds them, so that a load can prove itself.

They catch whatever a policy depends on that is not saved: a constant that `make_model` computes, or changed code. The
inputs are made up, so that a checkpoint gives away no observation.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.codec.samples import sample_observations
from tfrl.data.sample_batch import SampleBatch
from tfrl.graph.compilation import call_traced, nodes_of
from tfrl.models.layers import layers_in, tables_in
from tfrl.models.rl_module import RLModule, overrides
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
# A pass that draws numbers has no one answer, and one that writes would disturb the run.
_IMPURE_OP = re.compile(
    r"Random|Multinomial|TruncatedNormal|Rng|NonDeterministic|PyFunc|Assign|Resource(Scatter|Apply)|Insert"
)

_Passes: TypeAlias = dict[str, Callable[[Nest], Columns]]


def record(parts: Parts) -> dict[str, np.ndarray]:
    """Probes a policy, and changes nothing in it. The rows that rounding could tip become NaN."""
    rng, probes = np.random.default_rng(0), dict[str, np.ndarray]()
    # Whatever a user's spaces and model are, a probe never costs a checkpoint.
    with contextlib.suppress(Exception), parts.device.scope():
        inputs = {size: _inputs(parts, rng, largest) for size, largest in _LARGEST.items()}
        passes, found = (
            _passes(parts, inputs["small"]),
            {"is_coarse": np.array(_is_coarse(parts)), "tables": _digest(parts)},
        )
        for size, obs in inputs.items():
            outputs, again = (
                _outputs(passes, each) for each in (obs, nests.map_leaves(lambda leaf: _nudged(leaf, rng), obs))
            )
            for name in outputs.keys() & again.keys():
                is_steady = _errors(again[name], outputs[name]) <= _FINE[0] / 10
                found[f"{size}/outputs/{name}"] = np.where(is_steady[:, None], outputs[name], np.float32("nan"))
            found |= {f"{size}/inputs/{index}": leaf for index, leaf in enumerate(nests.flatten(obs))}
        probes = dict(sorted(found.items()))
    return probes


def mismatch(parts: Parts, probes: Mapping[str, np.ndarray]) -> str | None:
    """How a policy differs from the one that gave `probes`, as the start of a sentence. None if it does not."""
    with parts.device.scope():
        return _mismatch(parts, probes) if probes else None


def _mismatch(parts: Parts, probes: Mapping[str, np.ndarray]) -> str | None:
    if not np.array_equal(probes["tables"], _digest(parts)):
        return "A lookup table in its model has other entries"
    is_coarse = probes["is_coarse"] or _is_coarse(parts)
    allowed, spared = _COARSE if is_coarse else _FINE
    like = _inputs(parts, np.random.default_rng(0), 1.0)
    count = len(nests.flatten(like))
    inputs = {size: nests.unflatten_as(like, [probes[f"{size}/inputs/{i}"] for i in range(count)]) for size in _LARGEST}
    passes = _passes(parts, inputs["small"])
    for size, obs in inputs.items():
        outputs = _outputs(passes, obs)
        for name, saved in under(f"{size}/outputs", probes).items():
            # A GPU lets an id pass that is out of range, and another release may probe other critics.
            if name not in outputs and (is_coarse or not name.startswith("greedy/")):
                continue
            if name not in outputs or outputs[name].shape != saved.shape:
                return f"It no longer gives its output {name}"
            errors = _errors(outputs[name], saved)[np.isfinite(saved).all(1)]
            if (off := np.count_nonzero(~(errors <= allowed))) > spared * len(errors):
                return f"Its output {name} differs for {off} of {len(errors)} test inputs, by up to {errors.max():.1%}"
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


def _passes(parts: Parts, example: Nest) -> _Passes:
    """The greedy pass and the critics', traced for observations like `example`, as far as they are pure."""
    codec, network, model = parts.codec, parts.network, parts.network.model
    rows = len(nests.flatten(example)[0])

    def encoded(obs: Nest) -> SampleBatch:
        # Not the first state, which is mostly zeros, so that what is done to a state shows too.
        batch = codec.encode_step(obs, [tf.repeat(part[None] + 0.5, rows, 0) for part in network.initial_state])
        batch["actions"] = codec.encode_actions(nests.map_leaves(tf.constant, spaces.zeros(codec.action_space, rows)))
        return batch

    def greedy(batch: SampleBatch) -> Columns:
        dist, out = network.forward(batch, explore=False)
        found = {name: out[name] for name in ("vf_preds", "state_out") if isinstance(out, Mapping) and name in out}
        if dist.inputs is not None:
            return found | {"action_dist_inputs": dist.inputs}
        # Rounding may tip a discrete mode.
        return found | ({"action_logp": dist.logp(batch["actions"])} if codec.is_discrete else {"mode": dist.mode()})

    functions = {"greedy": greedy}
    if isinstance(model, RLModule) and overrides(model, "compute_values"):
        functions["critic"] = lambda batch: {"values": call_traced(model.compute_values, batch)}
    if hasattr(model, "q_values") and not network.initial_state:
        functions["critics"] = lambda batch: {"q_values": call_traced(model.q_values, batch["obs"], batch["actions"])}
    passes: _Passes = {}
    for name, function in functions.items():
        with contextlib.suppress(Exception):  # It may need more than observations.
            traced = parts.compiler.trace(lambda obs, function=function: function(encoded(obs)), example)
            if not any(_IMPURE_OP.search(node.op) for node in nodes_of(traced)):
                passes[name] = traced
    return passes


def _outputs(passes: _Passes, obs: Nest) -> dict[str, np.ndarray]:
    """Each output [B, K] of each pass that takes these observations."""
    outputs, rows = dict[str, np.ndarray](), len(nests.flatten(obs)[0])
    for name, run in passes.items():
        with contextlib.suppress(tf.errors.OpError):
            found = run(nests.map_leaves(tf.constant, obs))
            outputs |= prefixed(name, {key: _as_rows(each, rows) for key, each in found.items()})
    return outputs


def _as_rows(output: Nest, rows: int) -> np.ndarray:
    table = np.hstack([np.asarray(leaf, np.float32).reshape(rows, -1) for leaf in nests.flatten(output)])
    return table[:, :: -(-table.shape[1] // _MOST_COLUMNS)]


def _digest(parts: Parts) -> np.ndarray:
    """Of the model's lookup tables, in which a made-up input would seldom hit an entry."""
    tables = [each.export() for each in tables_in(parts.network.model) if hasattr(each, "export")]
    entries = [sorted(zip(keys.numpy().tolist(), values.numpy().tolist(), strict=True)) for keys, values in tables]
    return np.frombuffer(hashlib.sha256(repr(entries).encode()).digest(), np.uint8)

"""Compares an export with the live policy. Converters can give a model that loads and computes nonsense."""

import re
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.samples import sample_observations
from tfrl.errors import CheckpointError, DataError
from tfrl.export.signatures import VALID, Servable, named_leaves
from tfrl.graph.compilation import Concrete
from tfrl.nests import Columns, Nest

# A loaded export: named arrays in, named arrays out.
Runtime: TypeAlias = Callable[[Columns], Columns]

# One size is 1, to which converters like to fix the batch axis.
_BATCH_SIZES = (16, 1)
_RECURRENT_STEPS = 3


def in_tensorflow(function: Concrete) -> Runtime:
    """A signature as a runtime."""
    return lambda inputs: function(**nests.map_leaves(tf.constant, inputs))


def answered_observations(servable: Servable, by_row: Runtime) -> Nest:
    """A batch of random observations, all of which are valid to the signature `by_row`.

    A model may need more of its input than the space says, as one that takes a logarithm does.
    """
    size = _BATCH_SIZES[0]
    obs = sample_observations(servable.codec, size, np.random.default_rng(0))
    rows = np.flatnonzero(_outputs(by_row, first_inputs(servable, obs, size), "TensorFlow")[VALID])
    if not len(rows):
        raise CheckpointError(
            "For every made-up observation the policy gives NaN, infinity or a masked action, so its export cannot be "
            "checked and nothing was written. If the model needs values within bounds, give those to the space."
        )
    return nests.map_leaves(lambda leaf: leaf[np.resize(rows, size)], obs)


def first_inputs(servable: Servable, obs: Nest, size: int) -> Columns:
    """A signature's inputs for the first `size` rows of `obs`, at the start of an episode."""
    return _inputs(servable, nests.map_leaves(lambda leaf: leaf[:size], obs), _first_state(servable, size))


def _first_state(servable: Servable, size: int) -> list[np.ndarray]:
    return [np.repeat(part[None], size, 0) for part in servable.initial_state]


def _inputs(servable: Servable, obs: Nest, state: list[np.ndarray]) -> Columns:
    return named_leaves({"obs": servable.codec.as_inputs(obs), "state_in": state})


def _outputs(run: Runtime, inputs: Columns, runtime_name: str) -> Columns:
    try:
        return {name: np.array(value) for name, value in run(inputs).items()}
    except Exception as error:  # Each runtime has error classes of its own.
        raise CheckpointError(
            f"The export does not run in {runtime_name}, so nothing was written: {cause_of(error)}"
        ) from error


def check_against(servable: Servable, examples: Nest, run: Runtime, runtime_name: str) -> None:
    """Raises unless an export gives the policy's actions and state.

    Args:
        servable: The live policy.
        examples: The observations to compare them on, from `answered_observations`.
        run: The export, loaded in its runtime.
        runtime_name: What an error calls that runtime.
    """
    for size in _BATCH_SIZES:
        state = _first_state(servable, size)
        for step in range(_RECURRENT_STEPS if state else 1):
            obs = nests.map_leaves(lambda leaf, step=step, size=size: np.roll(leaf, step, 0)[:size], examples)
            got, again = (_outputs(run, _inputs(servable, obs, state), runtime_name) for _ in range(2))
            if any(not np.array_equal(got[name], again[name], got[name].dtype.kind == "f") for name in got):
                return  # It draws random numbers even without exploration, so there is no one right answer.
            actions, state_out, _ = servable.greedy(obs, state or None)
            valid = {VALID: np.ones(size, bool)} if VALID in got else {}
            for name, expected in (valid | named_leaves({"actions": actions, "state_out": state_out})).items():
                mismatch = _mismatch(got.get(name), expected)
                if mismatch is not None and not _is_a_tie(servable, name, got, actions, obs, state):
                    raise CheckpointError(
                        f"In {runtime_name} the export does not match the policy, so nothing was written: "
                        f"its output {name!r} {mismatch}."
                    )
            state = state_out


def cause_of(error: Exception) -> str:
    """The ops that a converter or runtime lacks, if its message names any, and otherwise the message's start."""
    lacking = re.findall(r"'tf\.(\w+)' op is neither|No Op registered for (\w+)", str(error))
    if lacking:
        return f"it lacks the ops {', '.join(sorted({first or second for first, second in lacking}))}."
    return f"{' '.join(str(error).split())[:300].rstrip('.')}."


def _tolerance() -> float:
    # A GPU multiplies in TensorFloat-32, which has ten bits of mantissa.
    coarse = tf.config.get_visible_devices("GPU") and tf.config.experimental.tensor_float_32_execution_enabled()
    return 1e-2 if coarse else 1e-4


def _mismatch(got: np.ndarray | None, expected: np.ndarray) -> str | None:
    """How an output differs from the expected one, as the end of a sentence. None if they agree."""
    if got is None:
        return "is missing"
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"is {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
    if expected.dtype == object:
        return None if list(map(tf.compat.as_bytes, expected.flat)) == list(got.flat) else "has other ids"
    error = np.abs(got.astype(float) - expected).max()
    allowed = 0.0
    if expected.dtype.kind == "f":
        allowed = max(_tolerance(), float(np.finfo(expected.dtype).eps)) * max(1.0, float(np.abs(expected).max()))
    return None if error <= allowed else f"is off by {error:.3g}"


def _is_a_tie(servable: Servable, name: str, got: Columns, actions: Nest, obs: Nest, state: Nest) -> bool:
    """Whether the export only chose other discrete actions that are as good, so that rounding decides."""
    own = named_leaves({"actions": actions})
    if name not in own or name not in got or (own[name].dtype.kind == "f" and not servable.codec.is_discrete):
        return False
    if (got[name].shape, got[name].dtype) != (own[name].shape, own[name].dtype):
        return False
    theirs = nests.unflatten_as(actions, list((own | {name: got[name]}).values()))
    try:
        first, second = (servable.log_likelihoods(each, obs, state or None) for each in (actions, theirs))
    except DataError:  # They are not even legal.
        return False
    return bool(np.allclose(first, second, rtol=0, atol=_tolerance() / 10))

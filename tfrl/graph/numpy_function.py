"""Runs a small traced function in NumPy, because a call into TensorFlow costs many times its arithmetic.

Each tensor is computed as seldom as possible:

- Constants come from TensorFlow once, and random draws for a block of seeds at a time. So neither needs a kernel, and
  the draws are those of the traced function.
- What depends on variables alone is computed when they are read.
- Deferred outputs, such as log-probabilities, are computed for many calls at once.
- Only the rest is computed at each call.

NumPy needs no further package and no conversion, and takes new weights as they are. ONNX Runtime and LiteRT need both.
The choice between it and TensorFlow rests on the trace alone, never on a timing, so a seed reproduces a run.

All values are kept in one list, and a tensor's slot is its index there.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import threadpoolctl

from tfrl import nests
from tfrl.graph.compilation import Compiler, Concrete
from tfrl.graph.kernels import Node, Unsupported, batched_kernel, has_kernel, kernel_for, multiplications
from tfrl.nests import Nest

_SEED, _VARIABLES, _ARGUMENTS = 1, 2, 4  # What a tensor depends on, as bits. With none, it is a constant.
_ONLY_READ_A_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_DTYPES = {tf.float32, tf.float64, tf.bool, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32}
# Work is an estimate in nanoseconds. Beyond the maximum, TensorFlow's fused kernels and threads repay its overhead.
_MAX_WORK = 300_000
_WORK_OF_AN_OP, _MULTIPLICATIONS_PER_WORK = 1_000, 32
_MAX_WEIGHTS = 2**21  # Each sample reads them, which may copy them.
_MAX_DEFERRED_SIZE = 1024  # Numbers in a tensor. To keep a larger one costs more than deferring saves.
_THREADED_FROM = 2**16  # Multiplications in one product, from which BLAS may use threads.
_MAX_STEPS_DRAWN, _MAX_NUMBERS_DRAWN = 1024, 2**18


class _Step(NamedTuple):
    """values[output] = kernel(*arguments(values)), or kernel(values[first]) if it takes one."""

    kernel: Callable[..., np.ndarray]
    arguments: Callable[[list[np.ndarray]], tuple[np.ndarray, ...]] | None
    first: int
    output: int


class _Op(NamedTuple):
    """A kernel, its form for many calls at once if it has one, and the slots of its inputs and output."""

    kernel: Callable[..., np.ndarray]
    batched: Callable[..., np.ndarray] | None
    inputs: list[int]
    output: int

    def as_step(self, kernel: Callable[..., np.ndarray]) -> _Step:
        arguments = operator.itemgetter(*self.inputs) if len(self.inputs) > 1 else None
        return _Step(kernel, arguments, self.inputs[0], self.output)


class SplitFunction(NamedTuple):
    """A function in two halves: the outputs that are needed at once, and those that are deferred.

    `call(*arguments)` gives (the immediate outputs, a note). `finish(notes)` gives the deferred outputs of those calls,
    [calls, ...].
    """

    call: Callable[..., tuple[Nest, Nest]]
    finish: Callable[[Sequence[Nest]], Nest]


class _Plan:
    """The tensors that some outputs need, in topological order, and what each depends on. Made during the trace."""

    def __init__(self, seed: tf.Tensor, arguments: list[tf.Tensor], outputs: list[tf.Tensor]) -> None:
        self.depends = {seed.name: _SEED} | {each.name: _ARGUMENTS for each in arguments}
        ops = seed.graph.get_operations()
        for op in ops:
            self._note(op)
        needed = {each.name for each in (*arguments, *outputs)}
        for op in reversed(ops):
            if any(each.name in needed and self.is_computed(each) for each in op.outputs):
                if not has_kernel(op):
                    raise Unsupported(f"there is no kernel for {op.type}")
                needed.update(each.name for each in op.inputs)
        self.tensors = [each for op in ops for each in op.outputs if each.name in needed]
        self.slots = {each.name: slot for slot, each in enumerate(self.tensors)}
        self.arguments, self.outputs = ([self.slots[each.name] for each in part] for part in (arguments, outputs))
        self._check()
        self.has_large_product = any(multiplications(each) >= _THREADED_FROM for each in self.tensors)

    def _note(self, op: tf.Operation) -> None:
        depends = 0
        if op.type == "ReadVariableOp":
            depends = _VARIABLES
        elif op.op_def.is_stateful:
            raise Unsupported(f"{op.type} has state or effects")
        elif op.type not in _ONLY_READ_A_SHAPE or not all(each.shape.is_fully_defined() for each in op.inputs):
            for each in op.inputs:
                depends |= self.depends[each.name]
        for each in op.outputs:
            self.depends.setdefault(each.name, depends)

    def is_computed(self, tensor: tf.Tensor) -> bool:
        """Whether a kernel must compute it: it is no argument, variable, constant or random draw."""
        return self.depends[tensor.name] > _SEED and tensor.op.type not in ("Placeholder", "ReadVariableOp")

    def _check(self) -> None:
        if any(each.dtype not in _DTYPES or not each.shape.is_fully_defined() for each in self.tensors):
            raise Unsupported("a tensor has no fixed shape, or a dtype that NumPy would round otherwise")
        work = sum(
            _WORK_OF_AN_OP + each.shape.num_elements() + multiplications(each) // _MULTIPLICATIONS_PER_WORK
            for each in self.tensors
            if self.is_computed(each) and each.op.type != "Identity"
        )
        weights = sum(each.shape.num_elements() for each in self.tensors if each.op.type == "ReadVariableOp")
        if work > _MAX_WORK or weights > _MAX_WEIGHTS:
            raise Unsupported("it is large enough for TensorFlow to be quicker")


class NumpyFunction:
    """A tensor function, translated to NumPy.

    Args:
        compiler: Traces the function, and runs its random draws.
        key: As for `Compiler.run`.
        function: (seed, *arguments) -> (immediate outputs, deferred outputs), all nests of tensors.
        *examples: Arrays with the arguments' shapes and dtypes.

    Raises:
        Unsupported: If the function has side effects or is large, or if an op has no kernel, or one that disagrees
            with TensorFlow on the examples.
    """

    def __init__(self, compiler: Compiler, key: Hashable, function: Callable[..., Nest], *examples: Nest) -> None:
        self._compiler, self._key = compiler, key

        def traced(seed: tf.Tensor, *leaves: tf.Tensor) -> list[tf.Tensor]:
            outputs = function(seed, *nests.unflatten_as(examples, list(leaves)))
            self._plan = _Plan(seed, list(leaves), nests.flatten(outputs))
            self._layout = nests.unflatten_as(outputs, self._plan.outputs)
            return self._plan.tensors

        given = [tf.constant(each) for each in (np.array([1, 1], np.int32), *nests.flatten(examples))]
        self._concrete: Concrete = compiler.trace(traced, *given)
        found = [np.asarray(each.numpy()) for each in self._concrete(*given)]
        plan, captured = self._plan, self._concrete.captured_inputs
        handles = dict(zip((each.name for each in self._concrete.inputs[len(given) :]), captured, strict=True))
        self._constants = [None if plan.depends[each.name] else found[slot] for slot, each in enumerate(plan.tensors)]
        self._drawn = [slot for slot, each in enumerate(plan.tensors) if plan.depends[each.name] == _SEED]
        self._reads: list[tuple[int, tf.Tensor, tf.DType]] = []  # Each variable's slot, handle and dtype.
        ops, (first, later) = self._ops(found, handles)
        self._once = [op.as_step(op.kernel) for op in ops if self._depends(op.output) == _VARIABLES]
        self._divide([op for op in ops if self._depends(op.output) != _VARIABLES], first, later)
        self._paths = list(zip(plan.arguments, (path for path, _ in nests.with_paths(examples)), strict=True))
        numbers = sum(found[slot].size for slot in self._drawn)
        self._block_size = max(min(_MAX_NUMBERS_DRAWN // max(numbers, 1), _MAX_STEPS_DRAWN), 1)
        self._block: tuple[tuple[int, int], list[np.ndarray]] | None = None

    def _depends(self, slot: int) -> int:
        return self._plan.depends[self._plan.tensors[slot].name]

    def _ops(self, found: list[np.ndarray], handles: dict[str, tf.Tensor]) -> tuple[list[_Op], Nest]:
        """(the ops, each checked against TensorFlow's values `found`; the slots of the outputs)."""
        plan, slots, read, ops = self._plan, dict(self._plan.slots), dict[str, int](), []
        for slot, tensor in enumerate(plan.tensors):
            if tensor.op.type == "ReadVariableOp":
                if (name := tensor.op.inputs[0].name) not in handles:
                    raise Unsupported("a variable is read by way of another op")
                if (first := read.setdefault(name, slot)) == slot:
                    self._reads.append((slot, handles[name], tensor.dtype))
                slots[tensor.name] = first
            elif plan.is_computed(tensor):
                node = Node(tensor, lambda each: self._constants[slots[each.name]])
                kernel, inputs = kernel_for(node), [slots[each.name] for each in node.passed.values()]
                if kernel is None:
                    slots[tensor.name] = inputs[0]
                    continue
                is_small = all(found[each].size <= _MAX_DEFERRED_SIZE for each in (*inputs, slot))
                ops.append(_Op(kernel, batched_kernel(node, kernel) if is_small else None, inputs, slot))
                if not _matches_tensorflow(ops[-1], found):
                    raise Unsupported(f"the kernel for {tensor.op.type} gives another result")
        return ops, nests.map_leaves(lambda slot: slots[plan.tensors[slot].name], self._layout)

    def _divide(self, ops: list[_Op], first: Nest, later: Nest) -> None:
        """Divides the ops into those of each call and those that are deferred, and finds what the latter read."""
        needed, kept = set(nests.flatten(first)), set(nests.flatten(later))
        self._each_call: list[_Step] = []
        self._deferred: list[_Step] = []
        for op in reversed(ops):
            if op.output in needed or op.batched is None:
                needed.update(op.inputs)
                self._each_call.insert(0, op.as_step(op.kernel))
            else:
                kept = (kept - {op.output}) | set(op.inputs)
                self._deferred.insert(0, op.as_step(op.batched))
        self._noted = sorted(slot for slot in kept if self._depends(slot) & (_SEED | _ARGUMENTS))
        self._unchanging = sorted(kept - set(self._noted))
        self._first, self._later = nests.picker(first), nests.picker(later)

    def bound(self, seeds: Iterator[tuple[int, int]]) -> SplitFunction:
        """The function with its variables fixed at their present values. Each call takes the next of `seeds`."""
        run = _run_on_one_thread if self._plan.has_large_product else _run
        values: list[Nest] = list(self._constants)  # By slot.
        for slot, handle, dtype in self._reads:
            values[slot] = np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
        run(self._once, values)
        paths, drawn, noted = self._paths, self._drawn, self._noted
        note = nests.picker(tuple(noted))

        def call(*arguments: Nest) -> tuple[Nest, tuple[np.ndarray, ...]]:
            for slot, path in paths:
                leaf: Nest = arguments
                for part in path:
                    leaf = leaf[part]
                values[slot] = leaf
            key, count = next(seeds)
            if drawn:
                block, row = divmod(count, self._block_size)
                for slot, draws in zip(drawn, self._draws(key, block), strict=True):
                    values[slot] = draws[row]
            run(self._each_call, values)
            return self._first(values), note(values)

        def finish(notes: Sequence[tuple[np.ndarray, ...]]) -> Nest:
            stacked = list(values)
            for slot, each in zip(noted, zip(*notes, strict=True), strict=True):
                stacked[slot] = np.array(each)
            for slot in self._unchanging:
                stacked[slot] = np.array([values[slot]]).repeat(len(notes), 0)
            _run(self._deferred, stacked)
            return self._later(stacked)

        return SplitFunction(call, finish)

    def _draws(self, key: int, block: int) -> list[np.ndarray]:
        """For each tensor that depends on the seed alone, its values [block size, ...] under that block's seeds."""
        if (known := self._block) is None or known[0] != (key, block):
            counts = np.arange(self._block_size) + block * self._block_size
            seeds = np.stack([np.full_like(counts, key), counts], 1).astype(np.int32)
            known = self._block = (key, block), self._compiler.run(("draws", self._key), self._draw, seeds)
        return known[1]

    def _draw(self, seeds: tf.Tensor) -> list[tf.Tensor]:
        tensors = self._plan.tensors

        def of_one(seed: tf.Tensor) -> list[tf.Tensor]:
            blanks = [tf.zeros(tensors[slot].shape, tensors[slot].dtype) for slot in self._plan.arguments]
            values = self._concrete(seed, *blanks)
            return [values[slot] for slot in self._drawn]

        specs = [tf.TensorSpec(tensors[slot].shape, tensors[slot].dtype) for slot in self._drawn]
        return tf.map_fn(of_one, seeds, parallel_iterations=1, fn_output_signature=specs)


def _run(steps: list[_Step], values: list[np.ndarray]) -> None:
    with np.errstate(all="ignore"):  # As in TensorFlow, where the side that a `where` drops may overflow.
        for kernel, arguments, first, output in steps:
            values[output] = kernel(values[first]) if arguments is None else kernel(*arguments(values))


def _run_on_one_thread(steps: list[_Step], values: list[np.ndarray]) -> None:
    """`_run` without BLAS's threads, which spin long after a product and would take a core from the next update."""
    with _blas().limit(limits=1):
        _run(steps, values)


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _matches_tensorflow(op: _Op, found: list[np.ndarray]) -> bool:
    """Whether a kernel agrees with TensorFlow. It gets TensorFlow's own inputs, so that rounding cannot add up."""
    inputs, wanted = [found[slot] for slot in op.inputs], found[op.output]
    with np.errstate(all="ignore"):
        return _agree(op.kernel(*inputs), wanted) and (
            op.batched is None or _agree(op.batched(*(each[None] for each in inputs)), wanted[None])
        )


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    # A GPU's products keep three digits, and the terms of a sum may cancel.
    size = np.abs(theirs[np.abs(theirs) < 1e8]).max(initial=0.1)
    return np.allclose(ours, theirs, rtol=1e-3, atol=3e-3 * size, equal_nan=True)

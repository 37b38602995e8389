"""Makes a SavedModel refuse inputs of the wrong shape. The C++ loader checks none, and most ops would broadcast."""

import tensorflow as tf


def checked(tensors: list[tf.Tensor], specs: list[tf.TensorSpec]) -> list[tf.Tensor]:
    """The same tensors, which fail when run unless they have the shapes of `specs` and equally many rows."""
    pairs = zip(tensors, specs, strict=True)
    tensors = [tf.ensure_shape(tensor, spec.shape, name=f"shape_of_{spec.name}") for tensor, spec in pairs]
    rows = [tf.shape(tensor)[0] for tensor in tensors]
    checks = [
        tf.raw_ops.Assert(
            condition=tf.equal(count, rows[0]),
            data=[f"{specs[0].name} and {spec.name} differ in their number of rows:", rows[0], count],
        )
        for spec, count in zip(specs[1:], rows[1:], strict=True)
    ]
    with tf.control_dependencies(checks):
        return [tf.identity(tensor) for tensor in tensors]

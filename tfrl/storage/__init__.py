"""Checkpoints and other files, on this machine or behind a scheme of `tf.io.gfile`. Local paths load no TensorFlow."""

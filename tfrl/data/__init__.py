"""Batches, spaces, returns and replay. Only the modules that compute on tensors load TensorFlow."""

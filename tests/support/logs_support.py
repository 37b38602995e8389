"""Reads a run's logs as other programs would."""

import json
import tempfile

import tensorflow as tf

from tfrl.storage.paths import read_bytes


def lines(folder):
    return [json.loads(line) for line in read_bytes(folder / "metrics.jsonl").splitlines()]


def line_steps(folder):
    return [line["env_runners"]["num_env_steps_sampled_lifetime"] for line in lines(folder)]


def event_steps(folder):
    """The steps of the metrics, in the order in which TensorBoard reads them: file by file, by name."""
    steps = []
    for file in sorted(file for file in folder.iterdir() if "tfevents" in file.name):
        with tempfile.NamedTemporaryFile(buffering=0) as copy:
            copy.write(read_bytes(file))
            events = tf.compat.v1.train.summary_iterator(copy.name)
            steps += [event.step for event in events if any(v.HasField("simple_value") for v in event.summary.value)]
    return steps

"""The warm-up requests, read by protobuf's own parser and run as a server would."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import empty_pb2, unknown_fields
from gymnasium import spaces

import tfrl

FILE = "assets.extra/tf_serving_warmup_requests"
SMALL = {"compile": "graph", "model": {"fcnet_hiddens": [4]}}


def fields(message, number):
    return [
        each.data
        for each in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
        if each.field_number == number
    ]


def records(folder):
    return list(tf.data.TFRecordDataset(str(folder / FILE)).as_numpy_iterator())


def requests(folder):
    """The inputs of each PredictionLog's predict_log.request, by its model_spec.signature_name."""
    found = {}
    for record in records(folder):
        [request] = fields(*fields(record, 6), 1)
        [signature] = fields(*fields(request, 1), 3)
        inputs = found[signature.decode()] = {}
        for entry in fields(request, 2):
            tensor = type(tf.make_tensor_proto(0)).FromString(*fields(entry, 2))
            inputs[fields(entry, 1)[0].decode()] = tf.make_ndarray(tensor)
    return found


def dqn(width):
    return tfrl.DQNPolicy(spaces.Box(-1, 1, (width,)), spaces.Discrete(2), SMALL)


def recurrent():
    space = spaces.Dict(x=spaces.Box(0, 255, (20_000,), np.uint8), kind=spaces.Discrete(3, start=5))
    return tfrl.PPOPolicy(space, spaces.Discrete(2), SMALL | {"model": {"use_lstm": True, "fcnet_hiddens": [4]}})


def bandit():
    space = spaces.Dict(item=spaces.Box(-1, 1, (1, 2)), action_mask=spaces.MultiBinary(1))
    return tfrl.BanditTFPolicy(space, spaces.Discrete(1))


@pytest.mark.medium
@pytest.mark.parametrize("make", [recurrent, bandit])
def test_each_signature_that_takes_observations_has_a_request_that_it_answers(tmp_path, make):
    make().export_model(tmp_path)
    model, found = tf.saved_model.load(tmp_path), requests(tmp_path)
    assert found.keys() == {name for name in model.signatures if not name.startswith("initial_state")}
    for name, inputs in found.items():
        specs = model.signatures[name].structured_input_signature[1]
        assert {key: value.dtype for key, value in inputs.items()} == {key: spec.dtype for key, spec in specs.items()}
        outputs = model.signatures[name](**inputs)
        assert {len(value) for value in (*inputs.values(), *outputs.values())} == {1}


def test_the_requests_that_tfrl_wrote_are_replaced_with_the_model(tmp_path):
    for width in (3, 5):
        dqn(width).export_model(tmp_path)
        assert requests(tmp_path)["serving_default"]["obs"].shape == (1, width)


@pytest.mark.medium
@pytest.mark.parametrize(
    "edit",
    [
        lambda ours: [b"\x32\x02\x0a\x00"],
        lambda ours: [*ours, ours[0]],
        lambda ours: ours[:1],
        lambda ours: [ours[0].replace(b"obs", b"OBS"), *ours[1:]],
        lambda ours: [],
        None,
    ],
    ids=["their-own", "added-to", "cut-down", "changed", "emptied", "unreadable"],
)
def test_a_users_requests_are_kept(tmp_path, edit):
    policy = dqn(3)
    policy.export_model(tmp_path)
    if edit is None:
        (tmp_path / FILE).write_text("These bytes are no TFRecord.")
    else:
        edited = edit(records(tmp_path))
        with tf.io.TFRecordWriter(str(tmp_path / FILE)) as writer:
            for record in edited:
                writer.write(record)
    theirs = (tmp_path / FILE).read_bytes()
    policy.export_model(tmp_path)
    assert (tmp_path / FILE).read_bytes() == theirs

"""Each shortcut that is taken for speed gives what the plain way gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW

import tfrl
from tfrl.graph.compilation import Compiler, nodes_of
from tfrl.graph.packing import SMALL, side_by_side
from tfrl.models.recurrent import run_sequences
from tfrl.policy.minibatches import permutation


@pytest.mark.parametrize("features", [1, 4, 24])
def test_the_fused_lstm_has_the_values_and_gradients_of_its_cell(features):
    rng = np.random.default_rng(0)
    inputs, weights, hidden, memory = (
        tf.constant(rng.normal(size=shape), tf.float32) for shape in ((3, 7, features), (3, 7, 8), (3, 8), (3, 8))
    )
    memory *= 5  # Beyond the fused op's default clip.
    cell = keras.layers.LSTMCell(8)
    cell(inputs[:, 0], [hidden, memory])

    def step_by_step(cell, inputs, state):
        outputs = []
        for step in tf.unstack(inputs, axis=1):
            output, state = cell(step, state)
            outputs.append(output)
        return tf.stack(outputs, 1), state

    def results(run):
        with tf.GradientTape() as tape:
            tape.watch([inputs, hidden, memory])
            outputs, state = run(cell, inputs, [hidden, memory])
            loss = tf.reduce_sum(outputs * weights)
        return [outputs, *state, *tape.gradient(loss, [inputs, hidden, memory, *cell.trainable_variables])]

    for fused, plain in zip(results(run_sequences), results(step_by_step), strict=True):
        np.testing.assert_allclose(fused, plain, atol=2e-5)


@pytest.mark.parametrize("size", [1, 63, 64, 101, 200, 1024])
def test_a_shuffle_holds_every_index_once(size):
    for seed in range(3):
        assert sorted(permutation(size, tf.constant([7, seed])).numpy()) == list(range(size))


def test_a_shuffle_without_sorting_favours_no_place_and_no_pair():
    size, draws = 64, 4000
    shuffle = tf.function(lambda: tf.map_fn(lambda n: permutation(size, tf.stack([3, n])), tf.range(draws)))
    places = shuffle().numpy().argsort(1)  # [draws, size]
    counts = np.stack([np.bincount(column, minlength=size) for column in places.T])
    assert np.abs(counts - draws / size).max() < 5.5 * np.sqrt(draws / size)
    quarter = places // 16
    together = (quarter[:, :, None] == quarter[:, None, :]).mean(0)[np.triu_indices(size, 1)]
    np.testing.assert_allclose(together, 15 / 63, atol=0.04)


@pytest.mark.parametrize("mode", ["auto", "graph", "xla"])
def test_an_argument_that_only_feeds_a_side_effect_is_still_passed(mode):
    total = tf.Variable(0.0)

    def function(added, unused, doubled):
        total.assign_add(tf.reduce_sum(added))
        return {"out": (doubled * 2,)}

    ones = np.ones(3, np.float32)
    compiler = Compiler(mode)
    for _ in range(2):
        result = compiler.run("key", function, ones, ones, 5 * ones)
    assert total.numpy() == 6
    np.testing.assert_array_equal(result["out"][0], [10, 10, 10])


def test_small_tensors_go_side_by_side_and_come_apart_again():
    rng = np.random.default_rng(0)
    small = [tf.constant(rng.normal(size=shape), tf.float32) for shape in ((2, 3), (), (4,))]
    others = [
        tf.ones([SMALL + 1]),
        tf.ones([2], tf.float16),
        tf.IndexedSlices(tf.ones([1, 2]), tf.range(1)),
        tf.ones([0]),
    ]
    mixed = [others[0], small[0], *others[1:3], *small[1:], others[3]]
    (vector, *rest), apart = side_by_side(mixed)
    assert vector.shape == [11] and list(map(id, rest)) == list(map(id, others))
    for found, given in zip(apart([2 * vector, *rest]), mixed, strict=True):
        assert type(found) is type(given)
        wanted = 2 * given if id(given) in map(id, small) else given
        np.testing.assert_array_equal(*(getattr(each, "values", each) for each in (found, wanted)), strict=True)


def test_large_and_small_gradients_that_are_not_clipped_take_one_step():
    rows = {"obs": np.ones((4, 1)), "new_obs": np.ones((4, 1)), "actions": [0] * 4, "rewards": np.ones(4)}
    rows |= {name: np.zeros(4, bool) for name in ("terminateds", "truncateds")}
    settings = {"model": {"fcnet_hiddens": [129, 128]}, "grad_clip": None, "compile": "graph", "seed": 0}
    policy = tfrl.DQNPolicy(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), settings | RAW)
    before = policy.model.get_weights()
    policy.learn_on_batch(rows)
    for old, new in zip(before, policy.model.get_weights(), strict=True):  # Adam's first step is as long as its rate.
        assert np.abs(new - old).max() == pytest.approx(policy.config.lr, rel=0.01)


@pytest.fixture
def ops_under_xla(monkeypatch, functions_by_name):
    """Gives the kinds of op that the last compiled call ran under XLA."""
    called, call = [], tf.raw_ops.StatefulPartitionedCall
    monkeypatch.setattr(tf.raw_ops, "StatefulPartitionedCall", lambda **k: called.append(k["f"]) or call(**k))

    def found():
        function = functions_by_name[called[-1]]
        library = {each.signature.name: each for each in function.graph.as_graph_def().library.function}
        jitted = [node for node in nodes_of(function) if "_XlaMustCompile" in node.attr]
        nodes = [node for node in jitted if node.attr["_XlaMustCompile"].b]
        for node in nodes:
            for name in (value.func.name for value in node.attr.values() if value.HasField("func")):
                nodes.extend(library[name].node_def)
        return {node.op for node in nodes}

    return found


def policies(kind, observed, **config):
    return [kind(observed, spaces.Discrete(3), config | {"seed": 0, "compile": mode}) for mode in ("graph", "auto")]


PICTURES = spaces.Box(0, 255, (4, 36, 36), np.uint8)
FILTERS = {"conv_filters": [[2, 8, 4], [2, 4, 2]], "post_fcnet_hiddens": [4]}


def test_one_image_is_convolved_by_xla_and_several_are_not(ops_under_xla):
    plain, quick = policies(tfrl.DQNPolicy, PICTURES, model=FILTERS)
    images = np.random.default_rng(0).integers(256, size=(2, *PICTURES.shape), dtype=np.uint8)
    for rows in (1, 2):
        wanted = plain.scores(images[:rows])
        np.testing.assert_allclose(quick.scores(images[:rows]), wanted, atol=1e-5)
        assert ("Conv2D" in ops_under_xla()) == (rows == 1)


@pytest.mark.filterwarnings("ignore:.*regret")
@pytest.mark.parametrize("exploration", ["UpperConfidenceBound", "ThompsonSampling"])
def test_a_bandit_chooses_alike_under_xla(exploration, ops_under_xla):
    rng, observed = np.random.default_rng(0), spaces.Box(-9, 9, (5,), np.float64)
    plain, quick = policies(tfrl.BanditTFPolicy, observed, exploration_config={"type": exploration})
    obs, actions = rng.normal(size=(256, 5)), rng.integers(3, size=256)
    for policy in (plain, quick):
        policy.learn_on_batch({"obs": obs, "actions": actions, "rewards": np.sin(obs[np.arange(256), actions])})
    wanted = plain.action_probabilities(obs)
    drawn, _, extra = quick.compute_actions(obs)
    assert "Cumsum" in ops_under_xla()
    np.testing.assert_allclose(extra["action_prob"], wanted[np.arange(256), drawn], rtol=1e-4)

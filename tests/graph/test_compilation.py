"""What runs under XLA, and that it gives what a plain graph gives."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tfrl.graph.compilation import Compiler, nodes_of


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

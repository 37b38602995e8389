"""A hook with a Python `if` on a tensor has AutoGraph convert all that it calls, tfrl's own functions too."""

import importlib
import inspect
import pkgutil

import pytest
import tensorflow as tf
from features import make
from probes import assert_identical

import tfrl
from tfrl.algorithms.ppo import ppo_loss

PACKAGES = ("tfrl.algorithms", "tfrl.exploration", "tfrl.models")
MODULES = ["tfrl.bandits.exploration", "tfrl.codec.codec", "tfrl.data.returns", "tfrl.losses", "tfrl.policy.mixins"]
MODULES += ["tfrl.codec.leaf_codecs", "tfrl.graph.seeds"]
MODULES += [
    each.name for name in PACKAGES for each in pkgutil.iter_modules(importlib.import_module(name).__path__, f"{name}.")
]


def functions_of(module):
    """Its functions and methods, but for constructors, which no trace runs."""
    owners = [module, *(each for each in vars(module).values() if inspect.isclass(each))]
    found = (each for owner in owners for each in vars(owner).values() if inspect.isfunction(each))
    return [each for each in found if each.__code__.co_filename == module.__file__ and each.__name__ != "__init__"]


@pytest.mark.medium
def test_autograph_can_read_the_assignment_expressions_that_a_hook_may_reach():
    """It fails on one in a comparison or a call, and then asks the user to report a bug to TensorFlow."""
    functions = [each for name in MODULES for each in functions_of(importlib.import_module(name))]
    assert ppo_loss in functions
    for function in functions:
        if ":=" in inspect.getsource(function):
            tf.autograph.to_graph(function, recursive=False)


@pytest.mark.medium
def test_a_converted_loss_that_calls_ours_learns_the_same(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # A function that is not converted raises.

    @tfrl.normalized
    def loss(policy, model, dist_class, batch):
        if not tf.reduce_any(policy.codec.encode(batch.raw)["action_mask"]):
            tf.print("No action is allowed.")
        return ppo_loss(policy, model, dist_class, batch)

    features = {"masks", "ids", "lists", "normalising"}
    plain, converted = (
        make("PPO", features),
        make("PPO", features, policy_class=tfrl.PPOPolicy.with_updates(loss_fn=loss)),
    )
    plain.train()
    converted.train()
    assert_identical(converted.policy.get_state(), plain.policy.get_state())

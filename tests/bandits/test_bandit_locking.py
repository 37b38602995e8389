"""Ctrl-C at any moment leaves a bandit unlocked, and as it was before the call or after it."""

import concurrent.futures
import inspect
import itertools
import os
import sys

import numpy as np
import pytest
from bandit_support import TS, bandit, box, quiet, same_state

import tfrl

pytestmark = quiet
PACKAGE = os.path.dirname(tfrl.__file__)


def interrupted(call, *moments):
    """Runs `call`, with Ctrl-C at the given points among those of tfrl's code where Python looks for signals.

    Returns the number of points that it passed.
    """
    passed = 0

    def on_event(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            passed += 1
            if passed in moments and not frame.f_code.co_flags & inspect.CO_GENERATOR:  # Closing one swallows it.
                sys.settrace(rearm)
                raise KeyboardInterrupt

    def rearm(*_):  # Python removes a profiler that raises.
        sys.settrace(None)
        sys.setprofile(on_event)

    try:
        sys.setprofile(on_event)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
        sys.setprofile(None)
    return passed


def check_whole(policy, call, tries):
    before = policy.get_state()
    call()
    policy.set_state(before)
    count, after = interrupted(call), policy.get_state()
    assert not same_state(before, after)
    rng, outcomes = np.random.default_rng(0), set()
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        for moment, twice in zip(np.linspace(1, count, tries).astype(int), itertools.cycle([False, True])):
            policy.set_state(before)
            interrupted(call, moment, *[moment + rng.integers(1, 60)] * twice)
            found = other_thread.submit(policy.get_state).result(timeout=60)
            outcomes.add(is_done := same_state(found, after))
            if not is_done:
                assert same_state(found, before), moment
                call()
                assert same_state(policy.get_state(), after), moment
    assert False in outcomes


def rows(count, arms, seed=0):
    rng = np.random.default_rng(seed)
    batch = {"obs": rng.normal(size=(count, 2)), "actions": np.arange(count) % arms, "rewards": rng.normal(size=count)}
    return batch | {"infos": {"regret": np.ones(count)}}


@pytest.mark.medium
def test_a_small_update_with_an_arm_on_trial():
    policy = bandit(box(2), 2, TS, model={"lambda_": 1}, compile="graph")
    policy.learn_on_batch(rows(300, 2))
    policy.add_arm()
    check_whole(policy, lambda: policy.learn_on_batch(rows(3, 3)), tries=120)


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 100])
def test_an_update_before_and_with_a_choice_of_the_penalties(count):
    policy = bandit(box(2), 2, compile="graph")
    policy.learn_on_batch(rows(300, 2))
    check_whole(policy, lambda: policy.learn_on_batch(rows(count, 2, seed=1)), tries=40)


@pytest.mark.medium
def test_acting():
    policy = bandit(box(2), 2, TS, compile="graph")
    check_whole(policy, lambda: policy.compute_actions(np.ones((3, 2))), tries=60)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "learned"), [("eager", 70), ("graph", 70), ("graph", 64)])
def test_an_update_that_keeps_its_rows_or_refits_a_kernel(mode, learned):
    policy = bandit(box(2), 2, model={"features": "kernel"}, compile=mode)
    policy.learn_on_batch(rows(learned, 2))
    check_whole(policy, lambda: policy.learn_on_batch(rows(66, 2, seed=1)), tries=8)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["learn", "add", "remove", "offer again", "set_weights"])
def test_a_change_of_the_arms(change):
    def fitted(items):
        log = {"age": np.arange(60.0), "item": list(items) * (60 // len(items)), "click": np.arange(60) % 7 < 3}
        return tfrl.BanditTFPolicy.from_logs(log, ["age"], "item", "click", config={"compile": "eager"})

    policy, weights = fitted("abc"), fitted("abcd").get_weights()
    policy.remove_arm("c")
    calls = {
        "learn": lambda: policy.learn_on_batch({"age": [1.0, 2.0], "item": ["a", "new"], "click": [0, 1]}),
        "add": lambda: policy.add_arm("new"),
        "remove": lambda: policy.remove_arm("a"),
        "offer again": lambda: policy.add_arm("c"),
        "set_weights": lambda: policy.set_weights(weights),
    }
    check_whole(policy, calls[change], tries=25)

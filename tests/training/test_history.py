"""`algorithm.history`, and how an algorithm and an evaluation show themselves."""

import functools
import json
import sys

import gymnasium
import numpy as np
import pandas
import pytest
from games import Cues
from logged import random_data
from probes import TINY, Counter, box

import tfrl
from tfrl.callbacks import Callback, Evaluate
from tfrl.training import history
from tfrl.training.evaluation import Evaluation

SMALL = {"model": TINY, "compile": "eager", "seed": 0}
APART = {"policies": ["a", "b"], "policy_mapping_fn": {"left_0": "a", "right_0": "b"}}
RETURN = "env_runners/episode_return_mean"


class Stroll(tfrl.Algorithm):
    """Samples one episode in each iteration, and learns nothing."""

    policy_class = tfrl.VPGPolicy

    def training_step(self):
        self.env_runner_group.sample(num_episodes=1)


def test_history_has_a_row_for_each_iteration_as_the_log_has(tmp_path):
    with Stroll(functools.partial(Counter, lengths=(2, 4)), log_dir=tmp_path, **SMALL) as stroll:
        assert stroll.history.empty
        stroll.train()["env_runners"].clear()  # The caller's to change.
        stroll.learn(10, callbacks=[Evaluate(8, 1)], progress=False)
    table = stroll.history
    assert table.index.name == "env_steps" and table.index.tolist() == [2, 6, 8, 12]
    assert table[RETURN].tolist() == pytest.approx([2, 3, 8 / 3, 3])
    np.testing.assert_equal(table["evaluation/env_steps"].tolist(), [np.nan, np.nan, 8, 8])
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    logged = pandas.json_normalize(list(lines), sep="/").set_index(table.index)
    pandas.testing.assert_frame_equal(table, logged, check_like=True)


@pytest.mark.parametrize(
    ("count", "kept"),
    [(4, [0, 1, 2, 3]), (5, [0, 2, 4]), (6, [0, 2, 4, 5]), (9, [0, 4, 8]), (100, [0, 32, 64, 96, 99])],
)
def test_a_long_history_is_thinned_evenly_and_keeps_its_ends(count, kept, monkeypatch):
    monkeypatch.setattr(history, "MOST_ROWS", 4)
    past = history.History()
    for step in range(count):
        past.add({"twice": 2 * step}, step)
    assert past.table()["twice"].to_dict() == {step: 2 * step for step in kept}


def test_history_starts_anew_from_a_checkpoint_or_a_state(tmp_path):
    stroll = Stroll(Counter, **SMALL).learn(3, progress=False)
    state = stroll.get_state()
    stroll.learn(3, progress=False).save(tmp_path)
    resumed = tfrl.load(tmp_path, Counter)
    assert resumed.history.empty
    assert resumed.learn(3, progress=False).history["training_iteration"].to_dict() == {9: 3}
    stroll.set_state(state)
    assert stroll.learn(3, progress=False).history["training_iteration"].to_dict() == {6: 2}


def test_only_reading_the_history_needs_pandas(monkeypatch):
    stroll = Stroll(Counter, **SMALL)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "3 steps" in repr(stroll.learn(3, progress=False))
    with pytest.raises(tfrl.MissingExtraError, match=r"history needs pandas.*tfrl\[data\]"):
        _ = stroll.history


def test_a_subclass_or_a_callback_keeps_a_history_of_its_own():
    class Mine(Stroll):
        def __init__(self, *args, **kwargs):
            self.history = []
            super().__init__(*args, **kwargs)

        def training_step(self):
            super().training_step()
            self.history.append(self.env_steps)

    class Noting(Callback):
        def on_train_result(self, algorithm, result):
            algorithm.history = self.history = result["training_iteration"]

    mine = Mine(Counter, **SMALL).learn(6, progress=False)
    mine.set_state(mine.get_state())
    assert mine.history == [3, 6]
    noting = Noting()
    assert Stroll(Counter, **SMALL).learn(6, callbacks=noting, progress=False).history == noting.history == 2


def test_with_several_policies_an_own_history_is_shared_like_any_attribute():
    class Counting(Stroll):
        def training_step(self):
            super().training_step()
            self.history += 1
            self.tally += 1

    counting = Counting(Cues, **APART, **SMALL)
    counting.history = counting.tally = 0
    counting.train()
    assert counting.history == counting.tally == 2
    assert repr(counting).startswith("<Counting on Cues: policies a, b; iteration 1; ")


def test_an_algorithm_shows_where_it_stands():
    with Stroll(Counter, **SMALL) as stroll:
        assert repr(stroll) == "<Stroll on Counter: not trained yet>"
        assert repr(stroll.learn(6, progress=False)) == "<Stroll on Counter: iteration 2; 6 steps; return 3.0>"
    assert repr(stroll).endswith("return 3.0; closed>")
    assert "Stroll object at" in repr(Stroll.__new__(Stroll))
    cloning = tfrl.BC(data=random_data(box(1), box(1)), **SMALL).learn(2, progress=False)
    assert repr(cloning).startswith("<BC: iteration 1; 2 steps; loss ")
    assert cloning.history["learners/num_updates_lifetime"].to_dict() == {2: 2}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: "CartPole-v1", "CartPole-v1"),
        (lambda: gymnasium.make("CartPole-v1"), "CartPole-v1"),
        (lambda: gymnasium.Wrapper(Counter()), "Counter"),
        (lambda: functools.partial(Counter), "Counter"),
        (lambda: type("Odd\x1b[2J", (Counter,), {}), r"Odd\x1b[2J"),
    ],
)
def test_an_algorithm_names_its_environment(make, name):
    assert repr(Stroll(make(), **SMALL)) == f"<Stroll on {name}: not trained yet>"


def test_an_evaluation_says_what_its_spread_is():
    played = Evaluation([1.0, 5.0], [2, 4])
    assert str(played) == "mean return 3.0 +- 2.0 (standard deviation over 2 episodes; mean length 3)"
    assert repr(played) == f"<Evaluation: {played}>"
    assert repr(Evaluation([], [])) == "<Evaluation: no episodes>"


def test_a_policy_shows_its_spaces():
    policy = tfrl.RandomPolicy(gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2))
    assert repr(policy) == "<RandomPolicy: observes Discrete(3); chooses Discrete(2)>"
    assert "PPOPolicy object at" in repr(tfrl.PPOPolicy.__new__(tfrl.PPOPolicy))

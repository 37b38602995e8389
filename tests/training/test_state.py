"""The state of an algorithm and of its callbacks, as a user extends it."""

import math

import numpy as np
import pytest
from games import Cues
from probes import TINY, Counter, assert_identical, differ

import tfrl
from tfrl.callbacks import Callback, EarlyStopping

QUICK = {"model": TINY, "seed": 0, "compile": "eager", "num_envs": 1, "rollout_fragment_length": 4}
PPO = QUICK | {"num_epochs": 1}
OWN = {
    "a/b": np.arange(3),
    "a": {"b": np.eye(2, dtype=np.float32), "c/d": np.array(True)},
    "list": [1, None, {"deep": np.array(["text"])}, -math.inf, np.float32(0.5)],
    "seed": 2**100,
    "empty": {},
}


class Stateful(tfrl.PPO):
    own = None

    def get_state(self):
        return super().get_state() | {"own": self.own}

    def set_state(self, state):
        super().set_state(state)
        self.own = state["own"]


def test_a_subclass_saves_json_values_and_arrays_in_any_nest(tmp_path):
    ppo = Stateful(Counter, **PPO)
    ppo.own = OWN
    ppo.save(tmp_path)
    found = tfrl.load(tmp_path, Counter).own
    assert_identical(found, OWN)
    assert (found["a"]["b"].dtype, type(found["list"][4]), type(found["seed"])) == (np.float32, np.float32, int)


@pytest.mark.parametrize(("own", "message"), [({"a": [object()]}, "'own', 'a', 0.*object"), ({1: 2}, "not text")])
def test_what_cannot_be_saved_is_named_and_spoils_no_checkpoint(own, message, tmp_path):
    ppo = Stateful(Counter, **PPO)
    ppo.save(tmp_path)
    ppo.own = own
    with pytest.raises(tfrl.CheckpointError, match=message):
        ppo.save(tmp_path)
    assert tfrl.load(tmp_path, Counter).own is None


def test_a_state_is_a_copy_and_takes_a_run_back():
    dqn = tfrl.DQN(
        "CartPole-v1", **QUICK, learning_starts=4, train_batch_size=4, training_intensity=1, replay_capacity=8
    )
    state, weights, rows = dqn.learn(12, progress=False).get_state(), dqn.policy.get_state(), dqn.replay.rows()
    assert differ(dqn.learn(12, progress=False).policy.get_state(), weights)
    dqn.set_state(state)
    assert_identical(dqn.policy.get_state(), weights)
    assert_identical(dqn.replay.rows()["obs"][:6], rows["obs"][2:])  # The two steps that waited have joined them.
    assert dqn.env_steps == 12


class Keeping(tfrl.PPO):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.early = tfrl.ReplayBuffer(50)

    def training_step(self):
        if not hasattr(self, "late"):
            self.late = tfrl.ReplayBuffer(3, alpha=0.5)
        rows = {"rewards": self.env_runner_group.sample()["rewards"]}
        self.early.add(rows), self.late.add(rows)
        self.metrics.log_value("sizes", 100 * len(self.early) + len(self.late), window=1)


def test_replay_buffers_are_saved_unasked(tmp_path):
    Keeping(Counter(rewards=[1, 2, 3]), **PPO).learn(8, progress=False).save(tmp_path)
    resumed = tfrl.load(tmp_path, Counter())
    assert resumed.early.rows()["rewards"].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert (resumed.late.rows()["rewards"].tolist(), resumed.late.alpha) == ([3, 1, 2], 0.5)


def test_each_of_several_policies_gets_its_own_buffers_back(tmp_path):
    Keeping(Cues, policies=["left_0", "right_0"], **PPO).learn(8, progress=False).save(tmp_path)
    result = tfrl.load(tmp_path, Cues).train()["policies"]
    assert [result[name]["sizes"] for name in ("left_0", "right_0")] == [1203, 1203]


class Counting(Callback):
    def __init__(self, by=1):
        self.by, self.total = by, 0

    def on_train_result(self, algorithm, result):
        self.total += self.by

    def get_state(self):
        return {"total": np.array([self.total])}

    def set_state(self, state):
        (self.total,) = state["total"]


def test_callbacks_get_their_states_back_once_by_class_and_place(tmp_path):
    tfrl.PPO(Counter, **PPO).learn(8, callbacks=[Counting(1), Counting(10)], progress=False).save(tmp_path)
    tfrl.load(tmp_path, Counter).save(tmp_path)  # Nobody has claimed them yet.
    resumed, callbacks = tfrl.load(tmp_path, Counter), [Counting(1), Counting(10), Counting(100)]
    resumed.learn(4, callbacks=[EarlyStopping(9), *callbacks], progress=False)
    resumed.learn(4, callbacks=(new := Counting()), progress=False)
    assert [each.total for each in (*callbacks, new)] == [3, 30, 100, 1]


def test_patience_goes_on_across_a_resume(tmp_path):
    tfrl.PPO(Counter, **PPO).learn(12, callbacks=EarlyStopping(patience=16), progress=False).save(tmp_path)
    assert tfrl.load(tmp_path, Counter).learn(99, callbacks=EarlyStopping(patience=16), progress=False).env_steps == 20

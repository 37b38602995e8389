"""Ape-X on real Ray. Starting a runner is slow, so the tests share one run, in order."""

import os
import signal
import time
import warnings

import numpy as np
import psutil
import pytest
import tensorflow as tf
from ray_support import Counter, runner_pids, shard_pid, until

import tfrl
from tfrl.algorithms.dqn import dqn_loss
from tfrl.replay.buffer import ReplayBuffer
from tfrl.runners.remote.cluster import ray
from tfrl.storage import checkpoint
from tfrl.storage.state import PIECE_BYTES, LazyArray, under

pytestmark = pytest.mark.slow

STARTS, DELAY, QUEUE = 1000, 200, 4


def make_policy_class():
    """Local functions go to the runners whole, as the hooks of a script do."""

    def add_bonus(policy, fragment):
        return {"bonus": 2 * fragment.raw["rewards"]}

    def loss_fn(policy, model, dist_class, batch):
        loss = dqn_loss(policy, model, dist_class, batch)
        return tfrl.Loss(loss.value, {"bonus": tf.reduce_mean(batch["bonus"])}, loss.td_error)

    return tfrl.DQNPolicy.with_updates("WithBonus", postprocess_fn=add_bonus, loss_fn=loss_fn)


@pytest.fixture(scope="module")
def apex():
    with tfrl.ApexDQN(
        Counter,
        policy_class=make_policy_class(),
        model={"fcnet_hiddens": [8]},
        exploration_config={"type": "RE3", "memory_size": 200, "embeds_dim": 4},
        gamma=0.9,
        num_env_runners=2,
        num_replay_buffer_shards=2,
        replay_capacity=100_000,
        learning_starts=STARTS,
        train_batch_size=32,
        training_intensity=2,
        learner_queue_size=QUEUE,
        max_requests_in_flight_per_replay_worker=2,
        max_weight_sync_delay=DELAY,
        min_sample_timesteps_per_reporting=400,
        normalize_observations=True,
        normalize_rewards=True,
        seed=0,
    ) as apex:
        yield apex


def saved_shards(apex):
    """Each shard's (rows, priorities), once the runners have finished what was asked of them."""
    runner_pids(apex)
    found = []
    for member in apex.trainer.replay.members:
        state = ray.get(member.actor.call.remote("get_state", []))
        buffer = ReplayBuffer(100_001, alpha=1)
        buffer.set_state(state)
        found += [(buffer.rows(), state["priorities"])] if len(buffer) else []
    return found


def stat(apex, *key):
    return apex.metrics.peek(key)


def test_runners_write_n_step_rows_with_their_td_errors_as_priorities(apex):
    apex.trainer.collector.request(apex.env_steps, False)
    shards = saved_shards(apex)
    assert len(shards) == 2
    for rows, priorities in shards:
        steps = np.minimum(7 - rows["obs"][:, 0], 3)
        np.testing.assert_allclose(rows["rewards"], 3 * (1 - 0.9**steps) / 0.1, rtol=1e-6)
        np.testing.assert_allclose(rows["discounts"], 0.9**steps, rtol=1e-6)
        np.testing.assert_array_equal(rows["new_obs"][:, 0], rows["obs"][:, 0] + steps)
        on_runner = apex.env_runner_group.foreach_env_runner(lambda r, rows=rows: r.policy.compute_td_error(rows))
        np.testing.assert_allclose(priorities, np.abs(on_runner[0]), atol=1e-4)


def test_nothing_is_learned_before_learning_starts_and_then_at_the_intensity(apex):
    assert apex.train()["learners"]["num_updates_lifetime"] == 0 and apex.env_steps < STARTS
    apex.learn(2000, progress=False)
    assert stat(apex, "learners", "num_updates_lifetime") == (apex.env_steps - STARTS) * 2 // 32


def test_a_hooks_column_and_re3s_bonus_reach_the_loss(apex):
    assert stat(apex, "learners", "bonus") == 6
    assert stat(apex, "learners", "intrinsic_reward_mean") > 0
    assert stat(apex, "env_runners", "episode_return_mean") == 21


def test_statistics_and_callbacks_see_each_step_once(apex):
    class Count(tfrl.callbacks.Callback):
        steps = 0

        def on_sample(self, algorithm, fragment):
            self.steps += len([info["pid"] for info in fragment["infos"].ravel()])

    runner_pids(apex)
    apex.trainer.count_finished()
    before, count = apex.env_steps, Count()
    weights = apex.learn(400, callbacks=[count], progress=False).policy.get_weights()
    assert count.steps == apex.env_steps - before
    assert weights["obs_moments/0/count"] == weights["return_moments/count"] == weights["timestep"] == apex.env_steps
    np.testing.assert_allclose(weights["obs_moments/0/mean"], [3, 100], rtol=0.02)


def test_the_learners_priorities_reach_the_shards(apex):
    before = saved_shards(apex)
    apex.train()
    for (_, old), (_, new) in zip(before, saved_shards(apex), strict=True):
        assert 0 < np.count_nonzero(old != new[: len(old)]) < len(old)


def test_runners_refresh_after_max_weight_sync_delay_steps_with_the_target_network(apex):
    start, syncs = apex.env_steps, 0
    for _ in range(8):
        syncs += apex.train()["env_runners"]["num_weight_syncs"]
    assert syncs == pytest.approx((apex.env_steps - start) / DELAY, abs=3)
    apex.env_runner_group.sync_weights()
    for state in apex.env_runner_group.foreach_env_runner(lambda runner: runner.policy.get_state()):
        for name, value in apex.policy.get_state().items():
            if name.startswith(("model/", "target/", "obs_moments/")):
                np.testing.assert_array_equal(state[name], value)
        assert state["optimizer/loss/0"] == 0


def test_a_slow_learner_holds_back_the_runners_and_every_queue_is_bounded(apex, monkeypatch):
    group, learn, seen = apex.trainer.collector, apex.policy.learn_on_batch, []

    def slowly(batch, **options):
        time.sleep(0.05)
        in_flight = [max(len(each.requests) for each in pool.members) for pool in (group.runners, group.replay)]
        seen.append([sum(len(draw.rows["rewards"]) for draw in group.replay.ready) / 32, *in_flight])
        return learn(batch, **options)

    monkeypatch.setattr(apex.policy, "learn_on_batch", slowly)
    start, updates = apex.env_steps, int(apex.policy.parts.learner.num_updates)
    while len(seen) < 40:
        apex.training_step()
        # One round of fragments may be owed, and two more may be on their way.
        assert apex.env_steps - start - (int(apex.policy.parts.learner.num_updates) - updates) * 16 <= 3 * 100 + 16
    waiting, fragments, draws = np.max(seen, 0)
    assert 2 <= waiting <= QUEUE and fragments <= 2 and draws <= 2
    assert stat(apex, "replay", "learner_queue_max") == QUEUE


def test_shards_do_not_load_tensorflow(apex):
    def loads_it(pid):
        return any("tensorflow" in each.path for each in psutil.Process(pid).memory_maps())

    assert loads_it(runner_pids(apex)[0])
    assert not any(loads_it(shard_pid(member)) for member in apex.trainer.replay.members)


def test_training_goes_on_when_a_runner_and_a_shard_are_killed(apex, monkeypatch):
    group, calls = apex.trainer.collector, []
    monkeypatch.setattr(apex, "on_worker_failures", lambda *actors: calls.append(actors))
    runner, shard = group.runners.members[1], group.replay.members[0]
    victims = runner_pids(apex)[1], shard_pid(shard)
    apex.training_step()
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        until(lambda: calls and stat(apex, "replay", "num_shard_restarts_lifetime"), apex.train)
    assert {str(each.message).split(" died")[0] for each in caught if each.category is RuntimeWarning} == {
        "The environment runner 1",
        "The replay shard 0",
    }
    assert calls == [([runner.actor], [group.runners.members[1].actor])]
    assert stat(apex, "env_runners", "num_restarts_lifetime") == 1
    assert stat(apex, "replay", "num_rows_lost_lifetime") >= shard.size > 0
    epsilon, weights = apex.env_runner_group.foreach_env_runner(
        lambda runner: (float(runner.policy.exploration.sub_exploration.epsilon), runner.policy.model.get_weights())
    )[1]
    assert epsilon == pytest.approx(0.4**8)
    np.testing.assert_equal(weights, apex.policy.model.get_weights())
    group.replay.wait_until_ready()
    assert apex.train()["learners"]["num_updates"] > 0
    assert group.replay.members[0].size > 0 and group.replay.members[0].serial == 2


def test_a_checkpoint_resumes_on_eight_runners_and_three_shards(apex, tmp_path):
    def priority_by_row(shards):
        return sorted((*row, p) for rows, priorities in shards for row, p in zip(rows["obs"], priorities, strict=True))

    apex.save(tmp_path / "saved")
    changes = {"num_env_runners": 8, "num_replay_buffer_shards": 3, "worker_side_prioritization": False}
    changes |= {"training_intensity": None, "replay_buffer_shards_colocated_with_driver": False}
    with tfrl.load(tmp_path / "saved", env=Counter, policy_class=make_policy_class(), **changes) as resumed:
        assert resumed.env_steps == apex.env_steps
        shards = saved_shards(resumed)
        assert len(shards) == 3 and priority_by_row(shards) == priority_by_row(saved_shards(apex))
        found = resumed.env_runner_group.foreach_env_runner(
            lambda runner: (float(runner.policy.exploration.sub_exploration.epsilon), int(runner.policy.timestep))
        )
        np.testing.assert_allclose(found, [(0.4**power, apex.env_steps) for power in range(1, 9)], rtol=1e-6)
        assert not any(
            name.startswith("target/")
            for name in resumed.env_runner_group.collector.runners.snapshots["default_policy"].needed
        )
        updates = int(apex.policy.parts.learner.num_updates)
        until(lambda: resumed.policy.parts.learner.num_updates > updates, resumed.train)
        assert stat(resumed, "env_runners", "num_restarts_lifetime") == 1


def test_a_slow_shard_costs_a_save_and_no_rows(apex, tmp_path, monkeypatch):
    replay = apex.trainer.replay
    apex.save(tmp_path)
    before, shards = {file: file.read_bytes() for file in tmp_path.iterdir()}, saved_shards(apex)
    slow = psutil.Process(shard_pid(replay.members[1]))
    monkeypatch.setattr(replay, "_timeout_s", 1.0)
    slow.suspend()
    try:
        with pytest.raises(tfrl.CheckpointError, match="shard 1 was silent"):
            apex.save(tmp_path)
    finally:
        slow.resume()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    np.testing.assert_equal(saved_shards(apex), shards)


def test_large_shards_are_saved_in_pieces(apex, tmp_path):
    member = apex.trainer.replay.members[0]
    runner_pids(apex)
    shrink = "from tfrl.runners.remote import shard; shard.PIECE_BYTES = {}".format
    ray.get(member.actor.__ray_call__.remote(lambda host: exec(shrink(500))))
    try:
        assert isinstance(apex.trainer.replay.get_state()[1]["0/priorities"], LazyArray)
        apex.save(tmp_path)
    finally:
        ray.get(member.actor.__ray_call__.remote(lambda host: exec(shrink(PIECE_BYTES))))
    saved = under("replay/0", checkpoint.read_arrays(tmp_path, checkpoint.read_manifest(tmp_path)))
    np.testing.assert_equal(saved, ray.get(member.actor.call.remote("get_state", [])))


def test_shards_restore_in_place_with_their_row_ids(apex):
    replay = apex.trainer.replay
    runner_pids(apex)
    counters, arrays = replay.get_state()
    before = saved_shards(apex)
    apex.train()
    runner_pids(apex)
    replay.set_state(counters, arrays)
    np.testing.assert_equal(saved_shards(apex), before)
    assert [member.serial for member in replay.members] == [2, 1]

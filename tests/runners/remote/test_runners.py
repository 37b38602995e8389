"""Synchronous sampling on real Ray actors. Starting a runner is slow, so tests share them."""

import threading
import traceback

import gymnasium
import numpy as np
import psutil
import pytest
import tensorflow as tf
from ray_support import Counter, Guest, is_running, runner_pids, until

import tfrl
from tfrl.runners.collector import join
from tfrl.runners.remote.cluster import Connection, ray
from tfrl.runners.remote.host import Host
from tfrl.runners.remote.pool import Member, Pool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def connection():
    connection = Connection(None)
    yield connection
    connection.close()


class TestWholeEpisodes:
    @pytest.fixture(scope="class")
    def vpg(self):
        def after_init(policy, *_):
            policy.visits = policy.add_variable("visits", 0, "runner")

        class Counting(tfrl.exploration.StochasticSampling):
            def end_iteration(self):
                self.policy.visits.assign_add(1)

        gymnasium.register("KnownOnlyHere-v0", entry_point=Counter)
        # A field of its own makes the config's class a new one, which no other process can import.
        policy_class = tfrl.VPGPolicy.with_updates(get_default_config=lambda: {"mine": 1}, after_init=after_init)
        settings = {"exploration_config": {"type": "Counting"}, "num_env_runners": 3, "mine": 5, "seed": 0}
        settings["normalize_rewards"] = False
        with tfrl.VPG("KnownOnlyHere-v0", policy_class=policy_class, **settings) as vpg:
            yield vpg
        del gymnasium.registry["KnownOnlyHere-v0"]

    @pytest.mark.parametrize("count", [10, 2])
    def test_no_episode_is_lost_to_rounding(self, vpg, count):
        before = vpg.env_steps
        batch = vpg.env_runner_group.sample(num_episodes=count)
        assert batch["terminateds"].sum() == count
        assert batch.count == vpg.env_steps - before == 7 * count
        np.testing.assert_allclose(batch["returns"][-2:], [3 + 0.99 * 3, 3])

    def test_each_runner_has_its_own_index_seeds_and_one_thread(self, vpg):
        def describe(runner):
            threads = tf.config.threading
            counts = threads.get_intra_op_parallelism_threads(), threads.get_inter_op_parallelism_threads()
            actions = runner.policy.compute_actions(np.zeros((64, 2), np.float32))[0]
            return runner.policy.runner_index, runner.policy.config.mine, counts, tuple(actions)

        found = vpg.env_runner_group.foreach_env_runner(describe)
        assert [each[:3] for each in found] == [(index, 5, (1, 1)) for index in range(3)]
        assert len({each[3] for each in found}) == 3
        assert len(set(vpg.env_runner_group.sample_fragment(num_episodes=3)["obs"][0, :, 1])) == 3

    def test_runners_get_the_weights_of_the_last_sync(self, vpg):
        def held():
            return vpg.env_runner_group.foreach_env_runner(lambda runner: runner.policy.get_weights())

        vpg.train()
        synced = vpg.policy.get_weights()
        vpg.policy.set_weights(synced | {"model/0": synced["model/0"] + 1})
        np.testing.assert_equal(held(), [synced] * 3)
        vpg.env_runner_group.sync_weights()
        np.testing.assert_equal(held(), [vpg.policy.get_weights()] * 3)

    def test_exploration_on_the_runners_hears_that_an_iteration_ended(self, vpg):
        vpg.train()
        assert vpg.env_runner_group.foreach_env_runner(lambda runner: int(runner.policy.visits)) == [vpg.iteration] * 3

    def test_an_error_in_a_function_is_the_callers_and_restarts_nothing(self, vpg):
        before = runner_pids(vpg)
        with pytest.raises(ZeroDivisionError):
            vpg.env_runner_group.foreach_env_runner(lambda runner: 1 / runner.policy.runner_index)
        assert runner_pids(vpg) == before

    def test_a_runners_own_variables_are_in_the_saved_state(self, vpg):
        group = vpg.env_runner_group
        group.foreach_env_runner(lambda runner: int(runner.policy.visits.assign(runner.policy.runner_index + 4)))
        state = vpg.trainer.get_state()
        group.foreach_env_runner(lambda runner: int(runner.policy.visits.assign(0)))
        vpg.trainer.set_state(state)
        assert group.foreach_env_runner(lambda runner: int(runner.policy.visits)) == [4, 5, 6]

    def test_close_ends_the_runners_but_not_a_ray_that_others_use(self, vpg):
        processes = [psutil.Process(pid) for pid in runner_pids(vpg)]
        vpg.close()
        until(lambda: not any(map(is_running, processes)), seconds=20)
        assert ray.is_initialized()
        with pytest.raises(tfrl.TfrlError, match="closed"):
            vpg.env_runner_group.sample(num_episodes=1)


class TestFragments:
    @pytest.fixture(scope="class")
    def ppo(self, tmp_path_factory):
        with tfrl.PPO(
            Counter,
            env_config={"orders": str(tmp_path_factory.mktemp("orders"))},
            num_env_runners=2,
            num_envs=2,
            rollout_fragment_length=50,
            minibatch_size=200,
            num_epochs=1,
            normalize_observations=True,
            ray_address="auto",
            sample_timeout_s=4,
            max_num_env_runner_restarts=1,
            seed=0,
        ) as ppo:
            yield ppo

    def test_statistics_count_each_observation_once(self, ppo):
        group, seen = ppo.env_runner_group, []
        for _ in range(5):
            seen.append(group.sample()["obs"])
            group.sync_weights()
        pooled = np.concatenate(seen).astype(float)
        for weights in [ppo.policy.get_weights(), *group.foreach_env_runner(lambda r: r.policy.get_weights())]:
            assert weights["obs_moments/0/count"] == len(pooled) == 1000
            np.testing.assert_allclose(weights["obs_moments/0/mean"], pooled.mean(0))
            np.testing.assert_allclose(weights["obs_moments/0/variance"], pooled.var(0))

    def test_sampling_follows_the_learner_without_being_sent_the_critic(self, ppo):
        ppo.train()
        batch = ppo.env_runner_group.sample()
        expected = ppo.policy.compute_log_likelihoods(batch["actions"], batch["obs"])
        np.testing.assert_allclose(batch["action_logp"], expected, atol=1e-5)
        shapes = [
            value.shape
            for value in ray.get(
                ppo.env_runner_group.collector.runners.snapshots["default_policy"].stored(False)
            ).values()
        ]
        assert (64, 2) in shapes and (64, 1) not in shapes

    def test_calls_reach_each_runners_environments_and_episodes_say_whose_they_were(self, ppo):
        class Collect(tfrl.callbacks.Callback):
            def on_episode_end(self, algorithm, episode):
                pids[episode.env_index] = episode.info["pid"]

        pids = {}
        ppo.learn(1, callbacks=Collect(), progress=False)
        assert pids == dict(enumerate(np.repeat(runner_pids(ppo), 2)))
        assert ppo.env_runner_group.call_envs("get_wrapper_attr", "_length") == [7] * 4

    def test_a_checkpoint_does_not_choose_the_cluster(self, ppo, tmp_path):
        ppo.save(tmp_path / "saved")
        with tfrl.load(tmp_path / "saved", env=Counter, num_env_runners=0, minibatch_size=100) as local:
            assert local.config.ray_address is None
            assert local.learn(100, progress=False).env_steps == ppo.env_steps + 100

    def test_a_runner_that_hangs_is_replaced(self, ppo, monkeypatch):
        calls, (kept, stuck) = [], runner_pids(ppo)
        process, actor = psutil.Process(stuck), ppo.env_runner_group.collector.runners.members[1].actor
        monkeypatch.setattr(ppo, "on_worker_failures", lambda *actors: calls.append(actors))
        open(f"{ppo.config.env_config['orders']}/hang-{stuck}", "w").close()
        with pytest.warns(RuntimeWarning, match="runner 1 was silent"):
            fragment = ppo.env_runner_group.sample_fragment()
        assert fragment["loss_mask"].shape == (50, 4) and fragment["loss_mask"].all()
        assert calls == [([actor], [ppo.env_runner_group.collector.runners.members[1].actor])]
        assert ppo.metrics.peek(("env_runners", "num_restarts_lifetime")) == 1
        assert runner_pids(ppo)[0] == kept
        until(lambda: not is_running(process), seconds=20)
        index, weights = ppo.env_runner_group.foreach_env_runner(
            lambda runner: (runner.policy.runner_index, runner.policy.model.get_weights())
        )[1]
        assert index == 1
        np.testing.assert_equal(weights, ppo.policy.model.get_weights())

    @pytest.mark.filterwarnings("ignore:The environment runner")
    def test_an_environment_that_always_fails_stops_the_run_with_its_traceback(self, ppo, tmp_path):
        open(f"{ppo.config.env_config['orders']}/fail", "w").close()
        with pytest.raises(ZeroDivisionError, match="the simulator broke") as caught:
            ppo.learn(10_000, progress=False)
        shown = "".join(traceback.format_exception(caught.value))
        assert "ray_support.py" in shown and "after 1 restarts in a row" in shown
        ppo.save(tmp_path / "saved")
        assert int(tfrl.load_policy(tmp_path / "saved").timestep) == ppo.env_steps


def test_more_runners_than_there_is_room_for_is_an_error():
    with pytest.raises(tfrl.ConfigError, match="too small for num_env_runners=10000"):
        tfrl.PPO("CartPole-v1", num_env_runners=10_000)


def test_an_environment_that_cannot_be_sent_is_an_error():
    lock = threading.Lock()
    with pytest.raises(tfrl.ConfigError, match="cannot be sent"):
        tfrl.PPO(lambda: lock and Counter(), num_env_runners=1)


def test_another_address_cannot_be_joined_meanwhile():
    with pytest.raises(tfrl.ConfigError, match="another algorithm"):
        Connection("127.0.0.1:1")


def test_fragments_of_different_lengths_are_padded_with_legal_steps():
    def fragment(steps, **more):
        ones = np.ones((steps, 1), bool)
        obs = {"action_mask": np.ones((steps, 1, 2))}
        return {"obs": obs, "rewards": ones * 1.0, "terminateds": ones, "loss_mask": ones, **more}

    joined = join([fragment(1), fragment(2, infos=np.full((2, 1), {"a": 1}))])
    for name in ("rewards", "terminateds", "loss_mask"):
        np.testing.assert_array_equal(joined[name], [[1, 1], [0, 1]])
    np.testing.assert_array_equal(joined["obs"]["action_mask"], np.ones((2, 2, 2)))
    assert joined["infos"][0].tolist() == [{}, {"a": 1}]


class LightPool(Pool):
    noun, host, cpus = "guest", Host, 0

    def _new_member(self, index):
        return Member(index)

    def _cpus(self, count):
        return self.cpus

    def _set_up(self, member):
        member.expect(member.actor.build.remote(Guest), None, True)

    def ask(self, method):
        return self.gather(lambda member, on_reply: member.send(method, on_reply=on_reply, may_fail=True))


@pytest.fixture
def pool(connection):
    pool = LightPool(connection, timeout_s=60, max_restarts=1)
    yield pool
    pool.close()


def test_an_actor_that_keeps_dying_stops_the_run(pool):
    pool.start(1)
    for _ in range(2):  # A caller who tries again gets the error again, and does not hang.
        with pytest.raises(tfrl.TfrlError, match="guest 0 died, after 1 restarts"):
            pool.ask("die")
    assert len(pool.take_replacements()) == 1


def test_only_a_finished_episode_forgives_an_exception():
    member = Member(0)
    member.failures, member.follows_exception = 2, True
    member.note_progress(finished_episode=False)
    assert member.failures == 2
    member.note_progress(finished_episode=True)
    assert member.failures == 0


def test_an_actor_whose_cpus_never_come_free_shares_the_others(pool, monkeypatch):
    monkeypatch.setattr("tfrl.runners.remote.pool._PLACEMENT_S", 0.3)
    pool.cpus = 10_000
    pool.start(1)
    assert psutil.pid_exists(pool.ask("pid")[0])
    assert not pool.take_replacements()

"""The parts of Ape-X that need no running Ray: settings, exploration and a shard's arithmetic."""

import math

import gymnasium
import numpy as np
import pytest

import tfrl
from tfrl.replay.table import SavedReplay
from tfrl.runners.remote.shard import Shard
from tfrl.training.presets import get_preset

BOX, DISCRETE = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)
CLUSTER = {
    "num_env_runners": 32,
    "rollout_fragment_length": 50,
    "n_step": 3,
    "max_weight_sync_delay": 400,
    "replay_capacity": 2_000_000,
    "num_replay_buffer_shards": 4,
    "learning_starts": 50_000,
    "replay_buffer_shards_colocated_with_driver": True,
    "worker_side_prioritization": True,
    "train_batch_size": 512,
    "training_intensity": 1,
    "target_network_update_freq": 500_000,
    "tau": 1,
    "min_sample_timesteps_per_reporting": 25_000,
    "min_time_s_per_reporting": 30,
    "max_requests_in_flight_per_sampler_worker": 2,
    "max_requests_in_flight_per_replay_worker": None,
    "timeout_s_sampler_manager": 0,
    "timeout_s_replay_manager": 0,
}


@pytest.mark.parametrize("algorithm", [tfrl.ApexDQN, tfrl.ApexDDPG])
def test_the_cluster_preset_has_rllibs_values_and_needs_an_environment(algorithm):
    config = algorithm.config_class(**get_preset(algorithm, "cluster"))
    assert {name: config[name] for name in CLUSTER} == CLUSTER
    with pytest.raises(tfrl.ConfigError, match="needs an environment"):
        algorithm.from_preset("cluster")


def test_rllibs_spellings_are_understood():
    config = tfrl.ApexDDPGConfig(
        num_workers=3,
        optimizer={"max_weight_sync_delay": 7, "num_replay_buffer_shards": 2},
        replay_buffer_config={"capacity": 9, "worker_side_prioritization": False},
        max_requests_in_flight_per_replay_worker=math.inf,
    )
    assert (config.num_env_runners, config.max_weight_sync_delay, config.num_replay_buffer_shards) == (3, 7, 2)
    assert (config.replay_capacity, config.worker_side_prioritization) == (9, False)
    assert config.max_requests_in_flight_per_replay_worker is None


@pytest.mark.parametrize(
    "fields",
    [
        {"num_env_runners": 0},
        {"max_requests_in_flight_per_replay_worker": 0},
        {"replay_capacity": 3, "num_replay_buffer_shards": 4},
        {"replay_capacity": 10**13},
    ],
)
def test_settings_that_cannot_work_are_refused_before_ray_starts(fields):
    with pytest.raises(tfrl.ConfigError, match=next(iter(fields))):
        tfrl.ApexDQN("CartPole-v1", **fields)


@pytest.mark.parametrize(("index", "count", "level"), [(0, 1, 0.4), (None, 0, 0.4), (1, 2, 0.4**8), (1, 3, 0.4**4.5)])
def test_each_runner_explores_at_its_own_level(index, count, level):
    def exploration(policy_class, action_space, kind):
        config = {"num_env_runners": count, "exploration_config": {"type": kind}, "model": {"fcnet_hiddens": [2]}}
        return policy_class(BOX, action_space, config, runner_index=index).exploration

    assert float(exploration(tfrl.DQNPolicy, DISCRETE, "PerWorkerEpsilonGreedy").epsilon) == pytest.approx(level)
    assert float(exploration(tfrl.DDPGPolicy, BOX, "PerWorkerOrnsteinUhlenbeckNoise").scale) == pytest.approx(level)


def test_the_first_runner_has_as_much_noise_as_ddpg_alone():
    def spread(kind):
        config = {"seed": 0, "exploration_config": {"type": kind, "random_timesteps": 0}}
        return tfrl.DDPGPolicy(BOX, BOX, config).compute_actions(np.zeros((2000, 1), np.float32))[0].std()

    assert spread("PerWorkerOrnsteinUhlenbeckNoise") == pytest.approx(spread("OrnsteinUhlenbeckNoise"), rel=1e-4)


def filled_shard(serial):
    shard = Shard(serial, capacity=4, alpha=1.0, epsilon=0.0, seed=0)
    shard.add({"rewards": np.arange(4.0)}, np.ones(4))
    return shard


def test_a_late_priority_never_lands_on_an_overwritten_slot():
    shard = filled_shard(5)
    ids = np.unique(shard.sample([], 100, 0.4)["row_ids"])
    shard.add({"rewards": np.arange(2.0)}, np.ones(2))
    np.testing.assert_array_equal(shard.get_state([(ids, np.full(4, 9.0))])["priorities"], [1, 1, 9, 9])


@pytest.mark.parametrize("other", [0, 2])
def test_row_ids_belong_to_one_shard(other):
    shard, ids = filled_shard(1), filled_shard(other).sample([], 100, 0.4)["row_ids"]
    assert not set(ids) & set(shard.sample([], 100, 0.4)["row_ids"])
    np.testing.assert_array_equal(shard.get_state([(ids, np.full(100, 9.0))])["priorities"], np.ones(4))


def test_a_wrapped_shard_is_read_oldest_first_with_each_rows_priority():
    shard = filled_shard(0)
    shard.add({"rewards": np.arange(4.0, 7.0)}, np.arange(4.0, 7.0))
    batches = list(SavedReplay(shard.get_state([])).batches(None))
    np.testing.assert_array_equal(np.concatenate([rows["rewards"] for rows, _ in batches]), [3, 4, 5, 6])
    np.testing.assert_array_equal(np.concatenate([priorities for _, priorities in batches]), [1, 4, 5, 6])


def test_a_shard_gives_no_piece_of_a_state_that_has_passed():
    shard = filled_shard(0)
    num_added, _ = shard.outline([])
    np.testing.assert_array_equal(shard.piece(num_added, "leaf_0", 1, 3), [1, 2])
    shard.add({"rewards": np.ones(1)}, None)
    assert shard.piece(num_added, "leaf_0", 1, 3) is None

"""Hindsight and recurrent replay in Ape-X's shards, on real Ray."""

import functools

import numpy as np
import pytest
from goal_envs import Trail, assert_relabelled
from probes import TINY, TINY_LSTM, Counter, box

import tfrl
from tfrl import nests

pytestmark = pytest.mark.slow

SMALL = {"num_env_runners": 1, "rollout_fragment_length": 7, "learning_starts": 28, "seed": 0, "compile": "eager"}
SMALL |= {"train_batch_size": 8, "training_intensity": 0.5, "min_sample_timesteps_per_reporting": 0}
SMALL |= {"learner_queue_size": 1, "normalize_observations": True}  # A longer queue is drawn before priorities are.


def learned_from(apex, steps):
    """The batches of its next steps."""
    batches, learn = [], apex.policy.learn_on_batch
    apex.policy.learn_on_batch = lambda rows, **settings: batches.append(rows) or learn(rows, **settings)
    apex.learn(steps, progress=False)
    assert batches
    return batches


def test_goals_come_from_the_same_episode_in_every_shard():
    data = tfrl.Dataset.record(None, Trail, steps=15)
    with tfrl.ApexDQN(
        Trail, hindsight=True, data=data, model=TINY, num_replay_buffer_shards=2, replay_capacity=46, **SMALL
    ) as apex:
        assert [shard.size for shard in apex.trainer.replay.members] == [10, 5]
        batches = learned_from(apex, 140)
    for rows in batches:
        assert_relabelled(rows, 3)
    assert len({weight for rows in batches for weight in rows["weights"]}) > 1


def test_sequences_span_fragments_and_survive_a_resume(tmp_path):
    env = functools.partial(Counter, [18], action_space=box(1))
    with tfrl.ApexDDPG(env, model=TINY_LSTM, burn_in=2, num_envs=2, replay_capacity=90, **SMALL) as apex:
        batches = learned_from(apex, 140)
        apex.save(tmp_path)
    with tfrl.load(tmp_path, env) as resumed:
        assert len(resumed.trainer.replay) == 90
        batches += learned_from(resumed, 56)
    rows = nests.map_leaves(lambda *leaves: np.concatenate(leaves), *map(dict, batches))
    starts = rows["obs"][:, :1, 0]
    np.testing.assert_array_equal(rows["obs"][..., 0], np.minimum(starts + np.arange(4), 17))
    np.testing.assert_array_equal(rows["burn_in_obs"][..., 0], np.maximum(starts + [-2, -1], 0))
    np.testing.assert_array_equal(rows["state_in"][0].any(1), starts[:, 0] > 0)
    assert starts.max() >= 8 and len(set(rows["weights"][:, 0])) > 1


def test_more_shards_than_runners_are_refused_for_sequences():
    with pytest.raises(tfrl.ConfigError, match="num_replay_buffer_shards"):
        tfrl.ApexDQN(Counter, model=TINY_LSTM, num_replay_buffer_shards=2, **SMALL)

"""RE3 inside whole algorithms."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfrl

pytestmark = pytest.mark.slow

ON_POLICY = {"num_envs": 2, "rollout_fragment_length": 12, "num_epochs": 1, "minibatch_size": None}
OFF_POLICY = {
    "rollout_fragment_length": 12,
    "learning_starts": 0,
    "train_batch_size": 12,
    "training_intensity": 1,
    "min_sample_timesteps_per_reporting": 0,
}
FIELDS = {"PPO": ON_POLICY, "VPG": {"num_episodes_per_train_batch": 2}}
RE3 = {"type": "RE3", "embeds_dim": 8, "memory_size": 40}


def make(name, env="MountainCar-v0", **fields):
    """A small algorithm whose episodes last 6 steps."""
    small = {"seed": 0, "compile": "eager", "model": {"fcnet_hiddens": [8]}, "exploration_config": RE3}
    small |= {"env_config": {"max_episode_steps": 6}, **FIELDS.get(name, OFF_POLICY)}
    return getattr(tfrl, name)(env, **small | fields)


def same_weights(first, second):
    pairs = zip(first.policy.model.get_weights(), second.policy.model.get_weights(), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


@pytest.mark.parametrize("name", ["VPG", "PPO", "DQN", "DDPG", "TD3", "SAC"])
def test_one_key_turns_it_on_and_only_the_bonus_changes(name):
    env = "MountainCar-v0" if name in ("VPG", "PPO", "DQN") else "MountainCarContinuous-v0"
    configs = {}, {"type": "RE3", "beta": 0}, {"type": "RE3"}
    plain, unpaid, paid = runs = [make(name, env, exploration_config=config) for config in configs]
    without, _, result = (run.train() for run in runs)
    assert same_weights(plain, unpaid) and not same_weights(plain, paid)
    assert result["learners"]["intrinsic_reward_mean"] > 0
    assert result["env_runners"]["episode_return_mean"] == without["env_runners"]["episode_return_mean"]
    own, wrapped = plain.policy.exploration, paid.policy.exploration.sub_exploration
    assert (type(wrapped), wrapped.random_timesteps) == (type(own), own.random_timesteps)


def test_an_n_step_row_gets_one_bonus():
    def loss_fn(policy, model, dist_class, batch):
        seen.append(batch)
        return tf.reduce_mean(model(batch["obs"]))

    seen = []
    dqn = make("DQN", n_step=3, gamma=0.5, policy_class=tfrl.DQNPolicy.with_updates(loss_fn=loss_fn))
    dqn.train()
    stored, (batch,) = dqn.replay.rows(), seen
    assert set(stored["rewards"]) == {-1.75, -1.5, -1}
    embeds, drawn = stored["obs_embeds"].astype(float), batch["row_ids"].numpy()
    distances = np.sort(np.linalg.norm(embeds[drawn, None] - embeds, axis=-1))[:, 5]
    bonus = dqn.policy.exploration.stats()["re3_beta"].numpy() * np.log1p(distances / distances.std())
    np.testing.assert_allclose(batch["rewards"], stored["rewards"][drawn] + bonus, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"beta": 0.4, "beta_schedule": "linear_decay", "rho": 0.5}, [0.4, 0.2, 0.1]),
        ({"beta_schedule": [[0, 1.0], [96, 0.0]]}, [0.8125, 0.5625, 0.3125]),
    ],
)
def test_the_weight_follows_its_schedule_through_a_checkpoint(settings, expected, tmp_path):
    # Each `train()` has two training steps of 12, and reports the mean of their weights.
    dqn = make("DQN", exploration_config=RE3 | settings, min_sample_timesteps_per_reporting=24)
    found = [dqn.train()["learners"]["re3_beta"] for _ in range(2)]
    dqn.save(tmp_path / "saved")
    assert [*found, tfrl.load(tmp_path / "saved").train()["learners"]["re3_beta"]] == pytest.approx(expected)


def test_it_is_in_the_checkpoint_and_not_in_the_export(tmp_path):
    dqn = make("DQN").learn(48, progress=False)
    dqn.save(tmp_path / "saved")
    resumed, rows = tfrl.load(tmp_path / "saved"), dqn.replay.sample(12)
    np.testing.assert_equal(resumed.policy.learn_on_batch(rows), dqn.policy.learn_on_batch(rows))
    np.testing.assert_equal(resumed.policy.get_state(), dqn.policy.get_state())
    assert dqn.policy.get_state()["re3/memory/embeds"].all()

    dqn.export(tmp_path / "served")
    exported = tf.train.list_variables(str(tmp_path / "served/variables/variables"))
    matrices = sorted(shape for _, shape in exported if len(shape) == 2)
    assert matrices == sorted(list(each.shape) for each in dqn.policy.model.weights if len(each.shape) == 2)


@pytest.mark.parametrize(
    "fields", [{"compile": "graph"}, {"model": {"use_lstm": True, "max_seq_len": 4}, "normalize_rewards": True}]
)
def test_on_a_tensor_environment(fields):
    ppo = make("PPO", "tfrl/MountainCar-v0", **fields)
    for count in (24, 48):
        result = ppo.train()
        assert ppo.policy.get_state()["re3/distances/count"] == count
    assert result["env_runners"]["episode_return_mean"] == -6
    bonus = result["env_runners"]["intrinsic_reward_mean"]
    assert bonus > 0 and bonus == pytest.approx(result["learners"]["intrinsic_reward_mean"])


def test_a_minigrid_id_works_as_it_is():
    pytest.importorskip("minigrid")
    batch = make("PPO", "MiniGrid-DoorKey-6x6-v0", model={}).env_runner_group.sample()
    assert set(batch["obs"]) == {"image", "direction"}
    views = np.column_stack([batch["obs"]["image"].reshape(24, -1), batch["obs"]["direction"]])
    gaps = np.linalg.norm(batch["obs_embeds"][:, None] - batch["obs_embeds"], axis=-1)
    np.testing.assert_array_equal(gaps < 1e-4, (views[:, None] == views).all(-1))


def test_the_example_draws_its_chart(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "argv", ["re3_state_visits.py", "1", str(tmp_path / "visits.png")])
    tf.config.run_functions_eagerly(True)  # For one fragment, that is quicker than compiling.
    try:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/re3_state_visits.py"), run_name="__main__")
    finally:
        tf.config.run_functions_eagerly(False)
    assert (tmp_path / "visits.png").read_bytes().startswith(b"\x89PNG")

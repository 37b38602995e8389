"""One seed gives one run, and a checkpoint holds all of it."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from probes import TINY, Counter, assert_identical, box, differ, transitions

import tfrl

pytestmark = pytest.mark.slow

PPO = {"model": TINY, "num_envs": 2, "rollout_fragment_length": 8, "num_epochs": 2, "minibatch_size": 8}
REPLAY = {"model": TINY, "train_batch_size": 8, "training_intensity": 0.3, "learning_starts": 400}
REPLAY |= {"replay_capacity": 600, "num_envs": 10, "rollout_fragment_length": 5, "compile": "graph", "n_step": 1}
NORMALIZE = {"normalize_observations": True, "normalize_rewards": True}


def test_a_seed_reproduces_a_run_while_another_is_alive():
    first, second = (tfrl.PPO("CartPole-v1", seed=0, **PPO, **NORMALIZE) for _ in range(2))
    other = tfrl.PPO("CartPole-v1", seed=1, compile="eager", **PPO)
    assert differ(first.policy.model.get_weights(), other.policy.model.get_weights())
    for _ in range(3):
        first.train()
        other.env_runner_group.sample()
        second.train()
        second.evaluate(episodes=1)
    assert_identical(first.policy.get_state(), second.policy.get_state())


@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_a_seed_reproduces_a_run_from_replay(name, env):
    settings = REPLAY | {"learning_starts": 0, "min_sample_timesteps_per_reporting": 0, "compile": "eager"}
    runs = [getattr(tfrl, name)(env, seed=0, prioritized_replay=True, **settings) for _ in range(2)]
    for run in runs * 2:
        assert run.train()["learners"]["num_updates"] > 0
    assert_identical(*(run.policy.get_state() for run in runs))


def test_a_run_without_a_seed_draws_one_and_keeps_it():
    first, second = (tfrl.PPO("CartPole-v1", **PPO) for _ in range(2))
    assert differ(first.policy.get_weights(), second.policy.get_weights())
    again = tfrl.PPO("CartPole-v1", seed=first.config.seed, **PPO)
    assert_identical(again.policy.get_state(), first.policy.get_state())


@pytest.mark.parametrize("name", ["DQN", "DDPG", "TD3", "SAC", "FlashSAC"])
def test_the_next_update_from_replay_is_the_same_after_a_resume(name, tmp_path):
    env = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
    settings = REPLAY | {"lr": [[0, 0.01], [1000, 0.001]], "prioritized_replay": name in ("DQN", "TD3")}
    settings["compile"] = "graph" if name == "DQN" else "eager"
    live = getattr(tfrl, name)(env, seed=0, **settings, **NORMALIZE).learn(500, progress=False)
    live.save(tmp_path)
    resumed = tfrl.load(tmp_path)
    assert (type(resumed), resumed.config, resumed.env_steps) == (type(live), live.config, 500)
    assert len(resumed.replay) == 500
    assert_identical(resumed.replay.probabilities(), live.replay.probabilities())
    batch = live.replay.sample(8)
    assert_identical(resumed.replay.sample(8), batch)
    for algorithm in (live, resumed):
        algorithm.policy.learn_on_batch(batch, minibatch_size=8, shuffle=False)
    assert_identical(resumed.policy.get_state(), live.policy.get_state())
    # 3.75 updates were due by the save, and with that remainder 5.625 are by now. One more was made by hand.
    assert resumed.learn(50, progress=False).metrics.peek(("learners", "num_updates_lifetime")) == 5 + 1


def test_rows_that_wait_for_their_n_steps_are_not_lost(tmp_path):
    settings = REPLAY | {"n_step": 3, "compile": "eager"}
    tfrl.DQN("CartPole-v1", **settings).learn(50, progress=False).save(tmp_path)
    assert len(tfrl.load(tmp_path).replay) == 50


def test_epsilon_goes_on_from_where_it_was_in_a_new_process(tmp_path):
    exploration = {"initial_epsilon": 1.0, "final_epsilon": 0.1, "epsilon_timesteps": 10_000}
    settings = REPLAY | {"learning_starts": 10_000, "num_envs": 50, "exploration_config": exploration}
    dqn = tfrl.DQN("CartPole-v1", seed=0, **settings).learn(5000, progress=False)
    dqn.save(tmp_path)
    script = (
        "import json, sys, tfrl\n"
        "dqn = tfrl.load(sys.argv[1])\n"
        "read = lambda: dqn.env_runner_group.foreach_env_runner(lambda r: float(r.policy.exploration.epsilon))\n"
        "first, actions = read(), dqn.policy.compute_actions([[0.1] * 4] * 40)[0].tolist()\n"
        "dqn.learn(1000, progress=False)\n"
        "print(json.dumps([first + read(), actions, 'ray' in sys.modules]))"
    )
    output = subprocess.run([sys.executable, "-c", script, tmp_path], check=True, stdout=subprocess.PIPE).stdout
    epsilons, actions, has_ray = json.loads(output.splitlines()[-1])
    assert epsilons == pytest.approx([0.55, 0.46])
    assert actions == dqn.policy.compute_actions([[0.1] * 4] * 40)[0].tolist()
    assert not has_ray


def test_dropout_and_the_policys_own_random_stream_resume(tmp_path):
    def loss(policy, model, dist_class, batch):
        noise = tf.random.stateless_normal([], policy.next_seed())
        return tf.reduce_mean(tf.square(model(batch["obs"], training=True) - noise))

    policy_class = tfrl.build_tf_policy(
        "Noisy",
        make_model=lambda *_: keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(2)]),
        loss_fn=loss,
    )
    live, twin = (policy_class(box(4), box(1), {"seed": 0}) for _ in range(2))
    batch = transitions(box(4), box(1))
    live.learn_on_batch(batch)
    twin.learn_on_batch(batch)
    live.save(tmp_path)
    resumed = tfrl.load_policy(tmp_path, policy_class=policy_class)
    for policy in (live, twin, resumed):
        policy.learn_on_batch(batch)
        assert_identical(policy.get_state(), live.get_state())
    with pytest.raises(tfrl.CheckpointError, match="policy_class=Noisy"):
        tfrl.load_policy(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="load_policy"):
        tfrl.load(tmp_path, policy_class=policy_class)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A PPO after 32 steps, and its checkpoint."""
    path = tmp_path_factory.mktemp("checkpoint")
    settings = {"lr": [[0, 0.01], [64, 0.002]], "kl_coeff": 0.2, "total_steps": 48, "compile": "eager"}
    ppo = tfrl.PPO("CartPole-v1", seed=0, **PPO, **NORMALIZE, **settings).learn(32, progress=False)
    ppo.save(path)
    return ppo, path


def test_ppo_resumes_its_counters_schedules_and_metrics(saved):
    live, path = saved
    resumed = tfrl.load(path)
    assert_identical(resumed.policy.get_state(), live.policy.get_state())
    assert_identical(resumed.metrics.peek(), live.metrics.peek())
    assert resumed.evaluate(2, seed=1) == live.evaluate(2, seed=1)
    result = resumed.learn(progress=False).metrics.peek()
    assert resumed.env_steps == result["env_runners"]["num_env_steps_sampled_lifetime"] == 48
    assert (result["training_iteration"], result["learners"]["lr"]) == (3, pytest.approx(0.004))


def test_a_resumed_run_does_not_replay_its_first_episodes(saved):
    fresh = tfrl.PPO(config=saved[0].config.copy()).env_runner_group.sample(num_steps=2)
    assert differ(tfrl.load(saved[1]).env_runner_group.sample(num_steps=2)["obs"], fresh["obs"])


def test_overrides_take_effect_and_keep_the_rest(saved):
    live, path = saved
    overrides = {"lr": 0.125, "entropy_coeff": 0.25, "clip_param": 0.5, "num_envs": 1, "num_sgd_iter": 1}
    resumed = tfrl.load(path, **overrides)
    assert_identical(resumed.policy.get_weights(), live.policy.get_weights())
    assert float(resumed.policy.kl_coeff) == float(live.policy.kl_coeff)
    assert int(resumed.policy.optimizers["loss"].iterations) == 8
    stats = resumed.train()["learners"]
    assert [stats[name] for name in ("lr", "entropy_coeff", "clip_param", "num_updates")] == [0.125, 0.25, 0.5, 1]
    assert resumed.env_steps == 40


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env": "Acrobot-v1"}, "observation_space"),
        ({"model": {"fcnet_hiddens": [9]}}, "do not fit"),
        ({"normalize_observations": False}, "normalis"),
        ({"gama": 0.5}, "'gamma'"),
    ],
)
def test_an_override_that_cannot_hold_is_refused(saved, overrides, message):
    with pytest.raises(tfrl.TfrlError, match=message):
        tfrl.load(saved[1], **overrides)


def test_overrides_of_exploration_and_replay(tmp_path):
    settings = REPLAY | {"compile": "eager"}
    tfrl.DQN("CartPole-v1", **settings).learn(50, progress=False).save(tmp_path)
    exploration = {"initial_epsilon": 0.25, "final_epsilon": 0.25}
    resumed = tfrl.load(tmp_path, exploration_config=exploration, replay_capacity=20, prioritized_replay=True)
    assert (float(resumed.policy.exploration.epsilon), len(resumed.replay)) == (0.25, 20)
    assert tfrl.load(tmp_path, exploration_config={"type": "StochasticSampling"}).env_steps == 50


def test_an_environment_that_is_code_must_be_passed_again(tmp_path):
    vpg = tfrl.VPG(Counter, env_config={"lengths": [5]}, model=TINY, compile="eager")
    vpg.save(tmp_path)
    assert_identical(tfrl.load_policy(tmp_path).get_state(), vpg.policy.get_state())
    with pytest.raises(tfrl.CheckpointError, match="env="):
        tfrl.load(tmp_path)
    assert tfrl.load(tmp_path, env=Counter).evaluate(1).lengths == [5]
    assert tfrl.load(tmp_path, env=Counter([2])).evaluate(1).lengths == [2]


def test_a_custom_algorithm_resumes_with_its_own_policy_class(tmp_path):
    class ResumableConfig(tfrl.Config):
        episodes: int = 1

    class Resumable(tfrl.Algorithm):
        config_class = ResumableConfig
        policy_class = tfrl.VPGPolicy.with_updates("ResumablePolicy")

        def training_step(self):
            self.env_runner_group.sample(num_episodes=self.config.episodes)
            self.metrics.aggregate([{"x": 1.0}, {"x": 5.0}], counts=np.array([3, 1]))

    Resumable(Counter, episodes=2, compile="eager").learn(1, progress=False).save(tmp_path)
    resumed = tfrl.load(tmp_path, env=Counter)
    assert (type(resumed), resumed.config.episodes, resumed.env_steps) == (Resumable, 2, 6)
    assert resumed.metrics.peek("x") == 2
    assert tfrl.load_policy(tmp_path, policy_class=Resumable.policy_class).config.episodes == 2

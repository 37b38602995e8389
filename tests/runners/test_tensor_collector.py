"""Training on tensor environments, where sampling, postprocessing and learning compile into one call."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW, TINY, TINY_LSTM, Counter, assert_identical, box, differ

import tfrl
from tfrl.algorithms.ppo import add_advantages

pytestmark = pytest.mark.slow

SIZES = {"num_envs": 2, "rollout_fragment_length": 5, "num_epochs": 1, "minibatch_size": None, "seed": 0}


class TensorCounter(tfrl.envs.TensorEnv):
    """`Counter`, in tensors: three steps, ended by the environment or by a time limit."""

    observation_space = Counter().observation_space
    action_space = spaces.Discrete(2)

    def __init__(self, end="terminated", obs_scale=1.0, reward=1.0):
        self.max_episode_steps = 3 if end == "truncated" else None
        self.obs_scale, self.reward, self.traces = obs_scale, reward, 0

    def reset(self, num_envs, seed):
        return tf.zeros([num_envs]), tf.zeros([num_envs, 1])

    def step(self, state, actions, seed):
        self.traces += 1
        ended = state >= (99 if self.max_episode_steps else 2)
        return state + 1, (state[:, None] + 1) * self.obs_scale, self.reward * tf.ones_like(state), ended


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_the_rows_are_those_of_the_same_gymnasium_environment(end):
    settings = {"model": TINY_LSTM, "compile": "eager", "normalize_observations": True} | SIZES
    batches = []
    for env in (TensorCounter(end), lambda: Counter(end=end)):
        group = tfrl.PPO(env, **settings).env_runner_group
        group.sample()
        group.sync_weights()
        batches.append({name: column for name, column in group.sample().items() if name != "infos"})
    assert batches[0][end + "s"].sum() == 4
    assert_identical(*batches)


def test_the_fused_call_learns_what_the_separate_calls_do():
    settings = {"normalize_observations": True, "normalize_rewards": True, "lr": [[0, 0.01], [100, 0]]}
    settings |= SIZES | {"model": TINY_LSTM, "compile": "eager"}
    fused, separate = (
        tfrl.PPO(env, **settings) for env in (TensorCounter("truncated"), lambda: Counter(end="truncated"))
    )
    for _ in range(3):
        results = fused.train(), separate.train()
    assert results[0]["env_runners"] == results[1]["env_runners"]
    assert results[0]["learners"] == pytest.approx(results[1]["learners"], abs=1e-4)
    for name, array in fused.policy.get_state().items():
        np.testing.assert_allclose(array, separate.policy.get_state()[name], atol=1e-4, err_msg=name)


def test_an_iteration_is_one_call_that_is_traced_once(monkeypatch):
    env = TensorCounter()
    ppo = tfrl.PPO(env, model=TINY, **SIZES, **RAW)
    ppo.train()
    traces, calls, run = env.traces, [], ppo.policy.parts.compiler.run
    monkeypatch.setattr(
        ppo.policy.parts.compiler, "run", lambda *args, **more: calls.append(args) or run(*args, **more)
    )
    results = [ppo.train()["env_runners"] for _ in range(3)]
    assert (len(calls), env.traces) == (3, traces)
    assert [result["num_episodes_lifetime"] for result in results] == [6, 10, 12]
    assert (results[-1]["episode_return_mean"], results[-1]["episode_len_mean"], ppo.env_steps) == (3, 3, 40)


def test_a_template_policy_runs_in_the_compiled_loop():
    def loss(policy, model, dist_class, batch):
        logp = dist_class.from_logits(model(batch["obs"])).logp(batch["actions"])
        stats = {"bonus": tf.reduce_mean(batch["bonus"]), "drift": tf.reduce_max(abs(logp - batch["action_logp"]))}
        return tfrl.Loss(-tf.reduce_mean(logp * tf.cast(batch["actions"], tf.float32)), stats)

    policy_class = tfrl.build_tf_policy(
        "LikesOnes",
        make_model=lambda *_: keras.Sequential([keras.layers.Dense(2)]),
        extra_action_out_fn=lambda policy, batch, model_out: {"two": 2 + 0 * model_out[:, 0]},
        postprocess_fn=lambda policy, batch: tfrl.SampleBatch(batch, bonus=batch["two"] * batch["rewards"]),
        loss_fn=loss,
    )
    ppo = tfrl.PPO(TensorCounter(reward=3.0), policy_class=policy_class, lr=0.2, **SIZES)
    stats = ppo.learn(300, progress=False).metrics.peek("learners")
    assert (stats["bonus"], stats["drift"]) == pytest.approx((6, 0), abs=1e-5)
    assert np.exp(ppo.policy.compute_log_likelihoods([1], [[1.0]])) > 0.9


def test_an_environment_and_a_hook_may_use_python_control_flow():
    class Branching(TensorCounter):
        def step(self, state, actions, seed):
            state, obs, rewards, ended = super().step(state, actions, seed)
            if tf.reduce_all(ended):
                rewards = 10 * rewards
            return state, obs, rewards, ended

    def loss(policy, model, dist_class, batch):
        value = tf.reduce_mean(model(batch["obs"]))
        if tf.reduce_max(batch["rewards"]) > 5:
            value = value - tf.stop_gradient(value) + 7
        return value

    policy_class = tfrl.build_tf_policy("Branching", loss_fn=loss)
    result = tfrl.PPO(Branching(), policy_class=policy_class, model=TINY, compile="graph", **SIZES).train()
    assert (result["env_runners"]["episode_return_mean"], result["learners"]["total_loss"]) == (12, 7)


def test_a_recurrent_normalised_run_stays_on_policy_and_resumes(tmp_path):
    settings = SIZES | {"model": TINY_LSTM, "normalize_observations": True, "normalize_rewards": True}
    ppo = tfrl.PPO("tfrl/CartPole-v1", clip_param=1e-4, **settings | {"rollout_fragment_length": 30})
    before = ppo.policy.model.get_weights()
    assert [ppo.train()["learners"]["clip_fraction"] for _ in range(3)] == [0, 0, 0]
    assert all(differ(old, new) for old, new in zip(before, ppo.policy.model.get_weights(), strict=True))
    ppo.save(tmp_path)
    resumed = tfrl.load(tmp_path)
    assert_identical(resumed.policy.get_state(), ppo.policy.get_state())
    assert tfrl.load(tmp_path, env="CartPole-v1", compile="eager").env_steps == resumed.env_steps == 180


def test_a_seed_reproduces_a_compiled_run():
    first, second = (tfrl.PPO("tfrl/Pendulum-v1", model=TINY, compile="graph", **SIZES) for _ in range(2))
    for ppo in (first, second, second, first):
        ppo.train()
    assert_identical(first.policy.get_state(), second.policy.get_state())
    starts = tfrl.PPO("tfrl/CartPole-v1", model=TINY, compile="graph", num_envs=3).env_runner_group
    batch = starts.sample(num_steps=300)
    first_steps = batch["obs"][np.roll(batch["terminateds"], 1)]
    assert len(np.unique(first_steps, axis=0)) == len(first_steps) > 3


def test_whole_episodes_and_evaluation():
    vpg = tfrl.VPG(TensorCounter(), num_envs=3, model=TINY, gamma=1.0, compile="graph", **RAW)
    for count in (10, 2):
        assert vpg.env_runner_group.sample(num_episodes=count)["returns"].tolist() == [3, 2, 1] * count
    assert vpg.evaluate(episodes=4).lengths == [3] * 4
    assert vpg.env_steps == 36


@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole"), ("TD3", "Pendulum"), ("SAC", "Pendulum")])
def test_off_policy_algorithms_sample_through_it(name, env):
    sizes = {"num_envs": 2, "rollout_fragment_length": 5, "train_batch_size": 10, "training_intensity": 1}
    settings = {"model": TINY, "replay_capacity": 100, "learning_starts": 40, "seed": 0, "n_step": 1}
    settings["compile"] = "auto" if name == "DQN" else "eager"
    algorithm = getattr(tfrl, name)(f"tfrl/{env}-v1", **sizes, **settings)
    before = algorithm.policy.model.get_weights()
    assert algorithm.learn(60, progress=False).metrics.peek(("learners", "num_updates_lifetime")) == 2
    rows = algorithm.replay.rows()
    assert len(np.unique(rows["obs"], axis=0)) == 60
    assert all(action in algorithm.policy.action_space for action in rows["actions"])
    assert all(differ(old, new) for old, new in zip(before, algorithm.policy.model.get_weights(), strict=True))


@pytest.mark.parametrize(("fault", "message"), [("obs_scale", "observation"), ("reward", "reward")])
def test_a_nan_from_the_environment_is_named_and_spoils_no_variable(fault, message):
    settings = {"normalize_observations": True, "normalize_rewards": True, "model": TINY, "compile": "eager"}
    ppo = tfrl.PPO(TensorCounter(**{fault: np.nan}), **settings, **SIZES)
    with pytest.raises(tfrl.DataError, match=f"{message}.*NaN"):
        ppo.train()
    assert all(np.isfinite(each).all() for each in ppo.policy.get_state().values())


def test_masks_and_nested_actions():
    class Masked(TensorCounter):
        observation_space = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(2))
        action_space = spaces.Dict(choice=spaces.Discrete(2, start=4), force=box(1, low=10, high=20))

        def observe(self, state):
            return {"x": 0 * state[:, None], "action_mask": tf.cast(tf.one_hot(int32(state) % 2, 2), tf.int8)}

        def reset(self, num_envs, seed):
            return tf.zeros([num_envs]), self.observe(tf.zeros([num_envs]))

        def step(self, state, actions, seed):
            legal = (int32(actions["choice"]) == 4 + int32(state) % 2) & (abs(actions["force"][:, 0] - 15) <= 5)
            return state + 1, self.observe(state + 1), tf.cast(legal, tf.float32), state >= 2

    def int32(values):
        return tf.cast(values, tf.int32)

    ppo = tfrl.PPO(Masked(), model=TINY, compile="graph", **SIZES).learn(50, progress=False)
    assert ppo.metrics.peek(("env_runners", "episode_return_min")) == 3


def test_a_second_try_without_xla_repeats_no_side_effect():
    def by_way_of_text(policy, batch):  # XLA has no strings, and finds that out only when the loop reaches this.
        return {"total": tf.strings.to_number(tf.strings.as_string(tf.reduce_sum(batch["rewards"])))}

    def sorting(policy, fragment):  # This keeps the whole from being one XLA program, which could fail only at once.
        return {**add_advantages(policy, fragment), "best": tf.math.top_k(fragment["rewards"], 2).values}

    policy_class = tfrl.PPOPolicy.with_updates(stats_fn=by_way_of_text, postprocess_fn=sorting)
    retried, plain = (
        tfrl.PPO(TensorCounter(), policy_class=policy_class, model=TINY, normalize_rewards=True, compile=mode, **SIZES)
        for mode in ("auto", "graph")
    )
    assert retried.train()["learners"]["total"] == pytest.approx(plain.train()["learners"]["total"])
    assert int(retried.policy.timestep) == 10
    for name, array in plain.policy.get_state().items():
        np.testing.assert_allclose(retried.policy.get_state()[name], array, atol=1e-5, err_msg=name)

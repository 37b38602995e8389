"""RLlib's builder calls and column names work where they have a meaning, and give advice where not."""

import logging

import pytest
from probes import TINY, Counter

import tfrl
from tfrl.config import resolve


class CountResults(tfrl.callbacks.Callback):
    def on_train_result(self, algorithm, result):
        algorithm.metrics.log_value("results", 1, reduce="sum")

    def on_episode_end(self, algorithm, episode):
        algorithm.metrics.log_value("ends", 1, reduce="sum")


def test_a_script_for_rllib_runs_as_it_reads(caplog):
    caplog.set_level(logging.NOTSET, "tfrl")  # The fixture puts the level back.
    config = (
        tfrl.PPOConfig()
        .environment(Counter)
        .framework("tf2", eager_tracing=False)
        .rollouts(num_rollout_workers=0, num_envs_per_worker=1, rollout_fragment_length=6)
        .resources(num_gpus_per_worker=0, num_cpus_per_worker=1)
        .debugging(seed=7, log_level="WARN")
        .exploration(exploration_config={"random_timesteps": 3})
        .evaluation(evaluation_interval=2, evaluation_duration=1, evaluation_config={"explore": False})
        .reporting(metrics_num_episodes_for_smoothing=5)
        .rl_module(model_config=TINY)
        .callbacks(CountResults)
        .training(num_sgd_iter=1)
    )
    ppo = config.build_algo()
    assert (ppo.config.compile, ppo.config.seed, ppo.policy.exploration.random_timesteps) == ("eager", 7, 3)
    assert (logging.getLogger("tfrl").level, ppo.config.model["fcnet_hiddens"]) == (logging.WARNING, [8])
    results = [ppo.train() for _ in range(2)]
    assert ["evaluation" in result for result in results] == [False, True]
    assert (results[1]["results"], results[1]["ends"], results[1]["evaluation"]["episode_return_mean"]) == (2, 4, 3)
    assert ppo.learn(6, progress=False).metrics.peek("results") == 3
    assert tfrl.Config().exploration(explore=False).exploration_config == {"type": "Greedy"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda config: config.framework("torch"), "TensorFlow only"),
        (lambda config: config.resources(num_gpus=8), "CUDA_VISIBLE_DEVICES"),
        (lambda config: config.resources(num_cpus_per_worker=4), "num_env_runners"),
        (lambda config: config.rollouts(observation_filter="MeanStdFilter"), "normalize_observations"),
        (lambda config: config.evaluation(evaluation_interval=1, evaluation_num_workers=2), "evaluation_num_workers"),
        (lambda config: config.debugging(log_level="LOUD"), "log_level"),
        (lambda config: config.callbacks(dict), "tfrl.callbacks.Callback"),
        (lambda config: config.api_stack(enable_rl_module_and_learner=True), "Remove"),
        (lambda config: resolve(config).callbacks(CountResults), "frozen"),
    ],
)
def test_what_has_no_meaning_gets_advice(call, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        call(tfrl.PPOConfig())


def test_a_users_field_wins_over_a_builder_call():
    class Mine(tfrl.VPGConfig):
        exploration: float = 0.5
        callbacks: int = 3
        build_algo: bool = True

    policy_class = tfrl.VPGPolicy.with_updates(get_default_config=lambda: {"evaluation": 2})
    config = tfrl.VPG(Counter, config=Mine(exploration=0.25), policy_class=policy_class).config
    assert (config.exploration, config.callbacks, config.evaluation) == (0.25, 3, 2)


def test_column_names():
    batch = tfrl.PPO(Counter, model=TINY, rollout_fragment_length=2, compile="eager").env_runner_group.sample()
    names = {value for name, value in vars(tfrl.SampleBatch).items() if name.isupper()}
    assert batch[tfrl.SampleBatch.OBS] is batch["obs"] and batch[tfrl.SampleBatch.NEXT_OBS] is batch["new_obs"]
    assert names - batch.keys() == {"dones", "prev_actions", "prev_rewards", "eps_id", "t", "seq_lens", "obs_embeds"}
    with pytest.raises(tfrl.DataError, match=r"terminateds \| truncateds"):
        batch[tfrl.SampleBatch.DONES]

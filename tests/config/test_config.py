"""Configs: reading, setting, subclassing, aliases, schedules and refusals."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf
import yaml
from gymnasium.vector import SyncVectorEnv
from probes import TINY, Counter, box

import tfrl

NAMES = ["VPG", "PPO", "DQN", "DDPG", "TD3", "SAC"]


@pytest.mark.parametrize("name", NAMES)
def test_each_algorithm_has_a_config_that_builds_it(name):
    algorithm_class, config = getattr(tfrl, name), getattr(tfrl, f"{name}Config")()
    assert algorithm_class.get_default_config() == config
    assert config.lr == config["lr"] == config.get("lr")
    assert config.get("nothing", 5) == 5
    assert config.normalize_observations == config.normalize_rewards == "auto"
    env = Counter(action_space=box(1) if name in ("DDPG", "TD3", "SAC") else None)
    assert type(config.environment(env).training(model=TINY, grad_clip=None).build()) is algorithm_class


def test_setters_change_the_config_and_return_it_and_the_algorithm_keeps_a_frozen_copy():
    config = tfrl.PPOConfig()
    assert config.environment("CartPole-v1").env_runners(num_envs=2).training(lr=0.1, model=TINY) is config
    ppo = config.build()
    config.training(lr=0.2).model["fcnet_hiddens"].append(3)
    assert (ppo.config.lr, ppo.config.num_envs, ppo.config.model["fcnet_hiddens"]) == (0.1, 2, [8])
    for change in (lambda: ppo.config.training(lr=1.0), lambda: setattr(ppo.config, "lr", 1.0)):
        with pytest.raises(tfrl.ConfigError, match="frozen"):
            change()
    assert ppo.config.copy().training(lr=0.3).lr == 0.3


def test_a_refused_call_changes_nothing():
    config = tfrl.PPOConfig()
    with pytest.raises(tfrl.ConfigError):
        config.training(lr=0.1, gamma=2)
    assert config == tfrl.PPOConfig()


def test_a_partial_model_merges_and_defaults_are_not_shared():
    config = tfrl.DQNConfig(model={"fcnet_hiddens": (4,)}).training(model={"conv_filters": [[4, [2, 2], 1]]})
    assert (config.model["fcnet_hiddens"], config.model["fcnet_activation"]) == ([4], "relu")
    tfrl.PPOConfig().model["fcnet_hiddens"].append(1)
    assert tfrl.PPOConfig().model["fcnet_hiddens"] == [64, 64]
    assert (tfrl.PPOConfig().kl_coeff, tfrl.PPOConfig().early_stop_kl) == (0, None)


def test_vpg_defaults():
    config = tfrl.VPGConfig()
    assert (config.num_episodes_per_train_batch, config.model["fcnet_hiddens"]) == (10, [64])


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("PPO", {"gama": 0.9}, "gama.*'gamma'"),
        ("PPO", {"model": {"fcnet_hidden": [4]}}, "'fcnet_hiddens'"),
        ("PPO", {"gamma": 1.5}, "gamma"),
        ("PPO", {"gamma": float("nan")}, "gamma"),
        ("PPO", {"lr": -1}, "lr"),
        ("PPO", {"lr": "fast"}, "lr"),
        ("PPO", {"lr": [[10, 1.0], [0, 0.1]]}, "lr"),
        ("PPO", {"lr": [[0, 1.0], [10, -1.0]]}, "lr"),
        ("PPO", {"lr": []}, "lr"),
        ("PPO", {"num_envs": 0}, "num_envs"),
        ("PPO", {"num_envs": 1.5}, "num_envs"),
        ("PPO", {"num_envs": True}, "num_envs"),
        ("PPO", {"seed": -1}, "seed"),
        ("PPO", {"compile": "xls"}, "'xla'"),
        ("PPO", {"normalize_rewards": "no"}, "normalize_rewards"),
        ("PPO", {"model": {"fcnet_hiddens": 64}}, "fcnet_hiddens"),
        ("PPO", {"model": {"fcnet_hiddens": [0]}}, "fcnet_hiddens"),
        ("PPO", {"model": {"fcnet_activation": "tahn"}}, "fcnet_activation"),
        ("PPO", {"policy_class": "PPOPolicy"}, "policy_class"),
        ("PPO", {"checkpoint_every": 10}, "log_dir"),
        ("PPO", {"num_gpus": 1}, "num_gpus has no meaning"),
        ("PPO", {"framework": "tf2"}, "framework has no meaning"),
        ("PPO", {"num_sgd_iter": 2, "num_epochs": 3}, "twice"),
        ("PPO", {"replay_capacity": 10}, "replay_capacity"),
        ("VPG", {"rollout_fragment_length": 10}, "num_episodes_per_train_batch"),
        ("DQN", {"no_local_replay_buffer": True}, "no_local_replay_buffer has no meaning"),
        ("DQN", {"replay_buffer_config": {"capacty": 5}}, "capacty"),
        ("DQN", {"training_intensity": 0}, "training_intensity"),
        ("DQN", {"exploration_config": {"type": "EpsilonGredy"}}, "'EpsilonGreedy'"),
        ("DQN", {"exploration_config": {"final_epsilom": 0.1}}, "'final_epsilon'"),
        ("DQN", {"exploration_config": {"final_epsilon": 2}}, "final_epsilon"),
        ("DQN", {"exploration_config": "EpsilonGreedy"}, "exploration_config"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(name, fields, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        getattr(tfrl, name)(Counter, **fields)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("PPO", {"model": {"conv_filters": [[4, 2, 1]]}}),
        ("PPO", {"model": {"lstm_cell_size": 8}}),
        ("PPO", {"model": {"max_seq_len": 8}}),
        ("PPO", {"model": {"log_std_init": -1}}),
        ("PPO", {"kl_target": 0.5}),
        ("DQN", {"prioritized_replay_alpha": 0.9}),
    ],
    ids=str,
)
def test_a_field_that_other_settings_leave_idle_is_not_ignored_in_silence(name, fields):
    (field,) = fields.get("model", fields)
    with pytest.warns(UserWarning, match=f"{field} has no effect"):
        getattr(tfrl, name)(Counter, **fields)


def test_fields_that_contradict_each_other_are_refused():
    with pytest.raises(tfrl.ConfigError, match="async"):
        tfrl.PPO(lambda: SyncVectorEnv([Counter]), gym_env_vectorize_mode="async")
    with pytest.raises(tfrl.ConfigError, match="scale"):
        tfrl.TD3("Pendulum-v1", exploration_config={"scale_schedule": 1, "final_scale": 0.1})


def test_older_spellings():
    piecewise = {"type": "PiecewiseSchedule", "endpoints": [(0, 0.1), (10, 0.01)]}
    old = tfrl.PPOConfig(num_workers=2, sgd_minibatch_size=32, num_sgd_iter=3, lr=piecewise, **{"lambda": 0.5})
    new = {"num_env_runners": 2, "minibatch_size": 32, "num_epochs": 3, "lambda_": 0.5}
    assert old == tfrl.PPOConfig(lr=[[0, 0.1], [10, 0.01]], **new)
    assert tfrl.DQNConfig(replay_buffer_config={"capacity": 7}).replay_capacity == 7
    assert tfrl.DQNConfig(**{"replay_buffer_config.capacity": 7}).replay_capacity == 7


def test_numpy_numbers_and_whole_floats_become_plain():
    config = tfrl.PPOConfig(num_envs=np.int64(2), total_steps=1e5, lr=np.float32(0.5))
    assert [type(each) for each in (config.num_envs, config.total_steps, config.lr)] == [int, int, float]


@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclasses.dataclass], ids=["bare", "decorated"])
def test_a_subclass_adds_checked_fields_and_new_defaults(decorate):
    @decorate
    class MyConfig(tfrl.Config):
        episodes: int = 3
        widths: list[int] = dataclasses.field(default_factory=lambda: [1])
        share: float = tfrl.option(0.5, "A share.", low=0, high=1)
        gamma: float = 0.5

    class Mine(tfrl.Algorithm):
        config_class = MyConfig
        policy_class = tfrl.VPGPolicy

    assert (MyConfig().episodes, MyConfig().widths, MyConfig().share, MyConfig().gamma) == (3, [1], 0.5, 0.5)
    for name, value in {"episodes": "many", "share": 2, "gamma": 2, "episode": 1}.items():
        with pytest.raises(tfrl.ConfigError, match=name):
            MyConfig(**{name: value})
    assert Mine(Counter, episodes=4).config.episodes == 4
    built = MyConfig(episodes=5).environment(Counter).build()
    assert (type(built), built.policy.config.episodes, built.policy.config.gamma) == (Mine, 5, 0.5)


def test_post_init_of_a_subclass_runs():
    @dataclasses.dataclass
    class Even(tfrl.Config):
        count: int = 2

        def __post_init__(self):
            if self.count % 2:
                raise ValueError("count must be even")

    with pytest.raises(ValueError, match="even"):
        Even(count=3)


@pytest.mark.parametrize("name", NAMES)
def test_the_dataclass_functions_work(name):
    config = getattr(tfrl, f"{name}Config")(gamma=0.5)
    assert dataclasses.asdict(config)["gamma"] == 0.5
    assert dataclasses.replace(config, lr=0.1) == config.copy().training(lr=0.1)
    assert copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config


def test_a_shallow_copy_of_a_config_is_independent():
    config = tfrl.VPGConfig()
    copy.copy(config).training(gamma=0.1)
    policy_class = tfrl.VPGPolicy.with_updates(get_default_config=lambda: tfrl.VPGConfig(gamma=0.5))
    assert config.training(policy_class=policy_class).gamma == 0.5


def test_the_fields_that_a_policy_declares_join_its_algorithms_config():
    policy_class = tfrl.VPGPolicy.with_updates(get_default_config=lambda: {"bonus": 0.5, "lr": 0.25})
    config = tfrl.VPG(Counter, policy_class=policy_class).config
    assert (config.bonus, config.lr, config.num_episodes_per_train_batch) == (0.5, 0.25, 10)
    config = tfrl.VPG(Counter, bonus=2, lr=0.1, policy_class=policy_class).policy.config
    assert (config.bonus, config.lr) == (2, 0.1)
    assert tfrl.VPGConfig().training(policy_class=policy_class).training(bonus=3).build(Counter).config.bonus == 3
    with pytest.raises(tfrl.ConfigError, match="'bonus'"):
        tfrl.VPG(Counter, policy_class=policy_class, bonsu=1)
    with pytest.raises(tfrl.ConfigError, match="bonus"):
        tfrl.VPG(Counter, policy_class=policy_class, bonus="big")
    with pytest.raises(tfrl.ConfigError, match="bonus"):
        tfrl.VPG(Counter, bonus=1)


def test_defaults_of_a_policys_config_subclass_reach_the_algorithm():
    class Mine(tfrl.PPOConfig):
        lr = 0.01
        bonus: float = 2.0

    config = tfrl.PPO(Counter, policy_class=tfrl.PPOPolicy.with_updates(get_default_config=Mine)).config
    assert (config.bonus, config.lr) == (2, 0.01)


def test_a_preset_takes_overrides_and_another_environment():
    tuned = tfrl.PPO.from_preset("CartPole-v1", seed=0).config
    changed = tfrl.PPO.from_preset("CartPole-v1", env=Counter(), lr=0.125).config
    assert (tuned.env, tuned.seed, changed.lr, changed.num_envs) == ("CartPole-v1", 0, 0.125, 1)
    assert changed.total_steps == tuned.total_steps > 0
    with pytest.raises(tfrl.ConfigError, match="'CartPole-v1'"):
        tfrl.PPO.from_preset("CartPole")


Declaring = tfrl.VPGPolicy.with_updates("Declaring", get_default_config=lambda: {"bonus": 0.5})


@pytest.mark.parametrize(
    "make",
    [
        lambda: Declaring.get_default_config().training(bonus=2),
        lambda: tfrl.VPGConfig(policy_class=Declaring, bonus=2),
        lambda: tfrl.VPG(Counter, policy_class=Declaring, bonus=2).config,
        lambda: Declaring(box(1), box(1), {"bonus": 2}).config,
    ],
)
def test_a_config_with_a_policys_fields_keeps_its_class_and_survives_every_kind_of_copy(make):
    config = make()
    assert type(config) is tfrl.VPGConfig
    assert dataclasses.asdict(config) == config.to_dict() | {"rollout_fragment_length": 128, "constraints": None}
    for twin in (pickle.loads(pickle.dumps(config)), copy.deepcopy(config), dataclasses.replace(config)):
        assert (twin, twin.bonus) == (config, 2)
        with pytest.raises(tfrl.ConfigError, match="bonus must be"):
            twin.copy().training(bonus="big")
    assert "bonus" not in tfrl.VPGConfig()


def test_a_frozen_config_is_frozen_all_the_way_down_and_copies_of_its_parts_are_not():
    frozen = tfrl.VPG(Counter, env_config={"rewards": [1.0]}, lr=[[0, 1], [5, 0]]).config
    for config in (frozen, pickle.loads(pickle.dumps(frozen))):
        for change in (
            lambda config=config: config.model.__setitem__("fcnet_hiddens", [1]),
            lambda config=config: config.model["fcnet_hiddens"].append(1),
            lambda config=config: config.model["custom_model_config"].update(a=1),
            lambda config=config: config.exploration_config.pop("type"),
            lambda config=config: config.lr[0].__setitem__(1, 3),
            lambda config=config: config.__setitem__("gamma", 0.5),
        ):
            with pytest.raises(tfrl.ConfigError, match="frozen"):
                change()
    for model in (frozen.model.copy(), copy.deepcopy(frozen.model), frozen.copy().model, frozen.to_dict()["model"]):
        model["fcnet_hiddens"].append(1)
        model["use_lstm"] = True
    assert json.loads(json.dumps(frozen.model)) == tfrl.VPGConfig().model


def test_an_environment_may_change_what_env_config_gives_it():
    def make(rewards):
        rewards.append(2.0)
        return Counter(rewards=rewards)

    assert tfrl.VPG(make, env_config={"rewards": [1.0]}).config.env_config == {"rewards": [1.0]}


def test_soft_defaults_give_way_to_another_algorithms_and_others_do_not():
    class Soft(tfrl.Config, soft_defaults=True):
        lr = 0.25

    class Hard(Soft):
        gamma = 0.5

    config = tfrl.PPO(Counter, policy_class=tfrl.PPOPolicy.with_updates(get_default_config=Hard)).config
    assert (config.lr, config.gamma) == (tfrl.PPOConfig().lr, 0.5)
    assert tfrl.PPO(Counter, policy_class=tfrl.VPGPolicy).config.lr == tfrl.PPOConfig().lr


def test_a_policys_wider_config_decides_which_algorithm_is_built():
    config = tfrl.DDPGConfig(model=TINY)
    assert config.training(policy_class=tfrl.TD3Policy) is config
    assert (type(config), config.policy_delay) == (tfrl.DDPGConfig, 2)
    assert type(config.build("Pendulum-v1")) is tfrl.TD3


def test_a_setting_that_equals_the_algorithms_default_still_overrules_the_policys(tmp_path):
    class Relu(tfrl.PPOConfig):
        model = {"fcnet_activation": "relu"}

    policy_class = tfrl.PPOPolicy.with_updates(get_default_config=Relu)
    tfrl.PPO("CartPole-v1", policy_class=policy_class, model={"fcnet_activation": "tanh"}).save(tmp_path)
    assert tfrl.load(tmp_path, policy_class=policy_class).config.model["fcnet_activation"] == "tanh"


def test_libraries_can_rebuild_and_write_the_parts_of_a_frozen_config():
    model = tfrl.VPG(Counter).config.model
    assert yaml.safe_load(yaml.safe_dump(model)) == tf.nest.map_structure(lambda leaf: leaf, model) == model
    assert tf.function(lambda settings: settings["fcnet_hiddens"][0])(model) == 64


def test_an_abstract_algorithm_does_not_keep_others_from_being_built():
    class Abstract(tfrl.Algorithm):
        @classmethod
        def get_default_config(cls):
            raise NotImplementedError

    assert type(tfrl.VPGConfig(model=TINY).build(Counter)) is tfrl.VPG
    assert Abstract in tfrl.Algorithm.__subclasses__()

"""Config fields as flags and in files."""

from pathlib import Path

import pytest

import tfrl
from tfrl import registry
from tfrl.training import presets

pytestmark = pytest.mark.slow


@pytest.fixture
def config_of(cli, monkeypatch):
    """The config with which a command line would start its algorithm."""

    class Started(Exception):
        pass

    def stop(self, config):
        raise Started(config)

    def config_of(line):
        with monkeypatch.context() as patch, pytest.raises(Started) as started:
            patch.setattr(tfrl.Algorithm, "__init__", stop)
            cli(f"train {line}")
        return started.value.args[0]

    return config_of


@pytest.mark.parametrize("name", registry.ALGORITHMS)
def test_every_field_of_every_algorithm_has_a_flag_with_help(cli, name):
    printed = "".join(cli(f"train {name} --help").split())
    for field, option in getattr(tfrl, name).get_default_config().options.items():
        assert f"--{field.rstrip('_').replace('_', '-')}" in printed
        assert field in ("env", "policy_class") or "".join(option.help.split()) in printed


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("--lr 1e-2", "lr", 0.01),
        ("--lr=0.5 --lr=0.25", "lr", 0.25),
        ("--lr '[[0, 1e-3], [1e5, 0]]'", "lr", [[0, 0.001], [100_000, 0]]),
        ("--lr [[0, 1], [10, 0]]", "lr", [[0, 1], [10, 0]]),
        ("--total_steps 1e6", "total_steps", 1_000_000),
        ("--lambda 0.5", "lambda_", 0.5),
        ("--lambda_ 0.5", "lambda_", 0.5),
        ("--sgd-minibatch-size 32", "minibatch_size", 32),
        ("--grad-clip none", "grad_clip", None),
        ("--normalize-observations", "normalize_observations", True),
        ("--normalize-observations 1", "normalize_observations", True),
        ("--standardize_advantages False", "standardize_advantages", False),
        ("--no-standardize-advantages", "standardize_advantages", False),
        ("--clip-rewards 2", "clip_rewards", 2.0),
        ("--log-dir 2024", "log_dir", "2024"),
        ("--model.use_lstm", "model.use_lstm", True),
        ("--model.log-std-init -1e-1", "model.log_std_init", -0.1),
        ("--model.fcnet-hiddens 8 4", "model.fcnet_hiddens", [8, 4]),
        ("--model.fcnet_hiddens 8,4", "model.fcnet_hiddens", [8, 4]),
        ("""--model '{"fcnet_hiddens": [8], "use_lstm": true}'""", "model.fcnet_hiddens", [8]),
        ("--model.max-seq-len 3 --model '{max_seq_len: 5}'", "model.max_seq_len", 3),
        ("--exploration-config.beta 0.5 --exploration-config.type RE3", "exploration_config.beta", 0.5),
        ("--env-config.max-episode-steps 9", "env_config.max_episode_steps", 9),
    ],
)
def test_a_flag_sets_its_field_before_or_after_the_names(config_of, flags, field, value):
    for line in (f"ppo CartPole-v1 {flags}", f"{flags} ppo CartPole-v1"):
        got = config_of(line)
        for key in field.split("."):
            got = got[key]
        assert got == value


def test_a_switch_that_also_takes_words(config_of):
    assert config_of("--hindsight dqn CartPole-v1")["hindsight"] is True
    assert config_of("--hindsight final dqn CartPole-v1")["hindsight"] == "final"


def test_flags_beat_the_file_which_beats_the_preset(config_of):
    text = "env: CartPole-v1\nlr: 1e-2\nnum-epochs: 3\nmodel.use_lstm: true\nenv_config:\n  a: 1\n  b: 2\n"
    Path("c.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = config_of("ppo --config c.yaml --num-sgd-iter 5 --model.max-seq-len 3 --env-config.b 3")
    preset = presets.get_preset(tfrl.PPO, "CartPole-v1")
    assert preset["lambda_"] != tfrl.PPOConfig().lambda_
    assert (config.lambda_, config.lr, config.num_epochs) == (preset["lambda_"], 0.01, 5)
    assert (config.model["use_lstm"], config.model["max_seq_len"], config.env_config) == (True, 3, {"a": 1, "b": 3})
    assert config_of("ppo CartPole-v1 --no-preset").lambda_ == tfrl.PPOConfig().lambda_
    borrowed = config_of("ppo Acrobot-v1 --preset CartPole-v1")
    assert (borrowed.env, borrowed.lambda_) == ("Acrobot-v1", preset["lambda_"])

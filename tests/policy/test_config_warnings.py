"""What a user gives a policy takes effect, or is named in a warning."""

import warnings

import keras
import numpy as np
import pytest
from gymnasium import spaces
from probes import Counter, box

import tfrl
from tfrl.storage import checkpoint

IMAGE, ACTIONS = box(8, 8, 1), spaces.Discrete(2)
OWN_OPTIMIZER = tfrl.VPGPolicy.with_updates(optimizer_fn=lambda policy, config: keras.optimizers.SGD(0.1))
OWN_MODEL = tfrl.VPGPolicy.with_updates(make_model=lambda *_: keras.layers.Dense(2))


@pytest.fixture(autouse=True)
def no_other_warning():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


@pytest.mark.parametrize(
    ("method", "hook"),
    [
        ("compute_actions", "action_distribution_fn"),
        ("compute_single_action", "action_distribution_fn"),
        ("postprocess_trajectory", "postprocess_fn"),
        ("compute_gradients", "update"),
        ("apply_gradients", "update"),
    ],
)
def test_an_override_that_training_goes_around_names_the_hook_to_use(method, hook):
    policy_class = tfrl.VPGPolicy.with_updates(mixins=[type("Mine", (), {method: lambda self, *_: None})])
    policy_class(box(1), ACTIONS)  # Alone, its caller decides what is called.
    with pytest.raises(tfrl.ConfigError, match=f"overrides {method}.*{hook}"):
        tfrl.VPG(Counter, policy_class=policy_class)


def test_an_algorithm_that_calls_an_override_itself_may_have_it():
    class Stepping(tfrl.VPG):
        policy_class = tfrl.VPGPolicy.with_updates(mixins=[type("Mine", (), {"apply_gradients": lambda *_: 7})])

        def training_step(self):
            self.metrics.log_value("own", self.policy.apply_gradients([]))

    assert Stepping(Counter).train()["own"] == 7


def test_a_bandit_overrides_none_of_those():
    tfrl.LinUCB("tfrl/LinearBandit-v0")


@pytest.mark.parametrize("policy_class", [tfrl.PPOPolicy, tfrl.VPGPolicy, tfrl.DQNPolicy])
@pytest.mark.parametrize(
    "model", [{"fcnet_hiddens": [256, 256]}, {"fcnet_hiddens": [64]}, {"fcnet_activation": "relu"}]
)
def test_dense_settings_on_an_image_are_named_even_at_some_algorithms_default(policy_class, model):
    with pytest.warns(UserWarning, match=f"{next(iter(model))} has no effect"):
        policy_class(IMAGE, ACTIONS, {"model": model})


@pytest.mark.parametrize("policy_class", [tfrl.PPOPolicy, tfrl.VPGPolicy, tfrl.DQNPolicy])
def test_defaults_are_not_warned_of_nor_their_copies_in_a_checkpoint(policy_class, tmp_path):
    policy_class(IMAGE, ACTIONS).save(tmp_path)
    tfrl.load_policy(tmp_path)


def test_a_rate_that_optimizer_fn_does_not_read_is_named(tmp_path):
    for lr in (0.5, tfrl.VPGConfig().lr):
        with pytest.raises(tfrl.ConfigError, match="does not read lr"):
            tfrl.VPG(Counter, policy_class=OWN_OPTIMIZER, lr=lr)
    tfrl.VPG(Counter, policy_class=OWN_OPTIMIZER).save(tmp_path)
    tfrl.load(tmp_path, Counter, policy_class=OWN_OPTIMIZER)
    for optimizer_fn in (lambda _, config: keras.optimizers.SGD(config.lr / 2), lambda policy, _: policy.adam()):
        tfrl.VPG(Counter, policy_class=tfrl.VPGPolicy.with_updates(optimizer_fn=optimizer_fn), lr=0.5)


def test_a_run_that_was_saved_with_what_is_refused_now_still_opens(tmp_path):
    tfrl.VPG(Counter, policy_class=OWN_OPTIMIZER).save(tmp_path)
    manifest = checkpoint.read_manifest(tmp_path)
    manifest["config"]["lr"] = 0.5
    checkpoint.write(tmp_path, manifest, checkpoint.read_arrays(tmp_path, manifest))
    with pytest.warns(UserWarning, match="does not read lr"):
        assert tfrl.load(tmp_path, Counter, policy_class=OWN_OPTIMIZER).config.lr == 0.5
    with pytest.raises(tfrl.ConfigError, match="does not read lr"):
        tfrl.load(tmp_path, Counter, policy_class=OWN_OPTIMIZER, lr=0.25)


def test_so_is_a_rate_of_one_objective():
    def objectives(policy, config):
        critic = tfrl.Objective(policy.adam(config.critic_lr), policy.model.critic_variables)
        return {"critic": critic, "actor": tfrl.Objective(keras.optimizers.SGD(), policy.model.actor_variables)}

    with pytest.raises(tfrl.ConfigError, match="does not read actor_lr"):
        tfrl.DDPGPolicy.with_updates(optimizer_fn=objectives)(box(1), box(1), {"actor_lr": 0.1, "critic_lr": 0.1})


def test_model_settings_that_make_model_does_not_read_are_named():
    OWN_MODEL(box(1), ACTIONS)
    with pytest.warns(UserWarning, match="model.fcnet_hiddens has no effect: make_model"):
        OWN_MODEL(box(1), ACTIONS, {"model": {"fcnet_hiddens": np.array([3])}})

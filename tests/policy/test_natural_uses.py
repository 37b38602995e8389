"""Ways of using the template that its description invites."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from gymnasium import spaces

import tfrl

OBS, ACTIONS, EAGER = spaces.Box(-1, 1, (4,)), spaces.Discrete(2), {"compile": "eager", "seed": 0}
ROWS = {"obs": np.ones((3, 4)), "actions": [0, 1, 0], "rewards": [1.0, 2.0, 3.0]}
Plain = tfrl.build_tf_policy(
    "Plain",
    make_model=lambda *_: keras.layers.Dense(2),
    loss_fn=lambda policy, model, dist_class, batch: tf.reduce_mean(model(batch["obs"])),
)


class Faster(tfrl.Config):
    lr: float = 0.1


def test_a_policys_defaults_overrule_an_algorithms_but_not_the_callers():
    declaring = Plain.with_updates(get_default_config=lambda: {"entropy_coeff": 0.05, "num_epochs": 2})
    config = tfrl.PPO("CartPole-v1", policy_class=declaring, num_epochs=3).config
    assert (config.entropy_coeff, config.num_epochs) == (0.05, 3)
    assert tfrl.VPG("CartPole-v1", policy_class=Plain.with_updates(get_default_config=Faster)).config.lr == 0.1


def test_further_fields_join_those_of_the_class_that_is_varied():
    variant = tfrl.DQNPolicy.with_updates(get_default_config=lambda: {"extra": 1})
    assert variant(OBS, ACTIONS).config.dueling is True
    assert variant(OBS, ACTIONS, tfrl.DQN("CartPole-v1", dueling=False).config).config.extra == 1


def test_a_tfp_distribution_obeys_the_mask():
    def by_tfp(policy, model, batch):
        return tfp.distributions.Categorical(tf.zeros([len(batch["obs"]["x"]), 2]))

    masked = spaces.Dict(x=OBS, action_mask=spaces.MultiBinary(2))
    policy = Plain.with_updates(make_model=None, action_distribution_fn=by_tfp)(masked, ACTIONS, EAGER)
    assert policy.compute_actions({"x": np.zeros((50, 4)), "action_mask": [[0, 1]] * 50})[0].tolist() == [1] * 50


def test_a_mixin_has_its_own_names_and_stats_fn_still_reports():
    class Counting:
        def setup(self):
            self.num_updates = self.add_variable("num_updates", 0, "learner")
            self.spares = [keras.Variable(7.0)]

        def update(self, batch):
            return {"count": self.num_updates.assign_add(1)}

    policy = Plain.with_updates(loss_fn=None, mixins=[Counting], stats_fn=lambda *_: {"two": 2.0})(OBS, ACTIONS, EAGER)
    stats = policy.learn_on_batch(ROWS)["learner_stats"]
    assert (stats["count"], stats["two"]) == (1, 2)
    assert [value for name, value in policy.get_state().items() if "spares" in name] == [7]


def test_a_subclass_of_the_default_model_can_extend_one_pass():
    class Tilted(tfrl.models.ActorCritic):
        def __init__(self, *args):
            super().__init__(*args)
            self.tilt = tf.constant([0.0, 50.0])

        def forward_exploration(self, batch):
            out = super().forward_exploration(batch)
            return out | {"action_dist_inputs": out["action_dist_inputs"] + self.tilt}

    model, batch = Tilted(OBS, ACTIONS), {"obs": tf.ones([1, 4])}
    gap = model.forward_exploration(batch)["action_dist_inputs"] - model.forward_inference(batch)["action_dist_inputs"]
    np.testing.assert_allclose(gap, [[0, 50]], atol=1e-4)


def test_a_model_with_two_heads_works_through_the_acting_hooks():
    def two_heads(*_):
        obs = keras.Input([4])
        return keras.Model(obs, [keras.layers.Dense(2)(obs), 3 * obs])

    policy = Plain.with_updates(
        make_model=two_heads,
        action_distribution_fn=lambda policy, model, batch: policy.distribution(model(batch["obs"])[0]),
        extra_action_out_fn=lambda policy, batch, model_out: {"tripled": model_out[1]},
    )(OBS, ACTIONS, EAGER)
    assert policy.compute_single_action(np.ones(4))[2]["tripled"].tolist() == [3] * 4


def test_columns_from_zip_count_their_rows():
    obs, rewards = zip(*[(np.zeros(4), 1.0)] * 3, strict=True)
    assert tfrl.SampleBatch(obs=obs, rewards=rewards).count == 3
    assert tfrl.SampleBatch(obs=[(0, 1), (1, 0), (1, 1)]).count == 3


def test_a_fragment_without_flags_can_be_learned_from_after_postprocessing():
    policy = tfrl.VPGPolicy(OBS, ACTIONS, EAGER)
    fragment = {"obs": np.zeros((3, 2, 4)), "actions": np.zeros((3, 2), int), "rewards": np.ones((3, 2))}
    assert policy.learn_on_batch(policy.postprocess_trajectory(fragment))["learner_stats"]["count"] == 6


def test_a_constant_epsilon_replaces_a_presets_ramp():
    dqn = tfrl.DQN.from_preset("CartPole-v1", exploration_config={"epsilon": 0.25})
    assert dqn.policy.exploration.epsilon.numpy() == 0.25


def test_a_bandit_refuses_re3():
    with pytest.raises(tfrl.ConfigError, match="RE3"):
        tfrl.BanditTFPolicy(OBS, ACTIONS, {"exploration_config": {"type": "RE3"}})

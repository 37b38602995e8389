"""A user's model for each family of algorithm, and the same model under a plain Keras training step."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from probes import box, transitions

import tfrl
from tfrl.models.distributions import Deterministic, SquashedGaussian

FAMILIES = ["VPG", "PPO", "DQN", "DDPG", "SAC"]
SETTINGS = {
    "VPG": {"standardize_returns": False},
    "PPO": {"standardize_advantages": False},
    "DQN": {"huber_threshold": None},
    "DDPG": {},
    "SAC": {"twin_q": False},
}


@contextlib.contextmanager
def keras_settings(dtype_policy="float32", data_format="channels_last", floatx="float32"):
    def use(dtype_policy, data_format, floatx):
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(dtype_policy)
        keras.config.set_image_data_format(data_format)

    use(dtype_policy, data_format, floatx)
    try:
        yield
    finally:
        use("float32", "channels_last", "float32")


def actions_of(family):
    return box(1) if family in ("DDPG", "SAC") else spaces.Discrete(2)


class Net(tfrl.RLModule):
    """It never says `training=`. `body()` gives the layers of the actor, and again those of the critic."""

    def __init__(self, family, body):
        super().__init__()
        self.family = family
        self.actor = keras.Sequential([*body(), keras.layers.Dense(1 if family == "DDPG" else 2)])
        self.features, self.head = keras.Sequential(body()), keras.layers.Dense(1)

    def forward_train(self, batch):
        return {"action_dist_inputs": self.actor(batch["obs"])}

    def compute_values(self, batch):
        return self.q_values(batch["obs"], tf.zeros([tf.shape(batch["obs"])[0], 1]))[0]

    def q_values(self, obs, actions, **mode):
        features = self.features(obs, **mode)
        return [self.head(tf.concat([features, tf.cast(actions, features.dtype)], -1))[:, 0]]

    def get_train_action_dist_cls(self):
        if self.family not in ("DDPG", "SAC"):
            return super().get_train_action_dist_cls()
        return (SquashedGaussian if self.family == "SAC" else Deterministic).for_space(self.action_space)

    actor_variables = property(lambda self: self.actor.trainable_variables)
    critic_variables = property(lambda self: self.features.trainable_variables + self.head.trainable_variables)


def policy_class(family, body, optimizer):
    def optimizers(policy, config):
        if family not in ("DDPG", "SAC"):
            return optimizer()
        own = {"critic": policy.model.critic_variables, "actor": policy.model.actor_variables}
        own |= {"alpha": [policy.log_alpha]} if family == "SAC" else {}
        return {name: tfrl.Objective(optimizer(), variables) for name, variables in own.items()}

    return getattr(tfrl, f"{family}Policy").with_updates(
        make_model=lambda *_: Net(family, body), optimizer_fn=optimizers
    )


def rows_for(family, space):
    """Every row terminates, so that its target is its reward."""
    rows = transitions(space, actions_of(family), 8)
    rewards = rows["rewards"]
    more = {"returns": rewards, "advantages": rewards, "value_targets": rewards, "action_logp": np.full(8, -0.7, "f")}
    return rows | more | {"terminateds": np.ones(8, bool)}


class PlainKeras:
    """What `Model.train_step` does, on a copy of a policy's model. Of SAC, whose actor draws noise, only the critic."""

    def __init__(self, policy, body, optimizer):
        self.net = Net(policy.model.family, body)
        obs = tf.zeros([1, *policy.observation_space.shape])
        self.net.actor(obs), self.net.compute_values({"obs": obs})
        for own, theirs in zip(self.net.variables, policy.model.variables, strict=True):
            own.assign(theirs)
        self.optimizers = {}
        for name in ("critic", "actor"):
            self.net.compile(optimizer())  # Under mixed_float16 this adds loss scaling.
            self.optimizers[name] = self.net.optimizer

    def step(self, rows):
        net, obs, rewards, family = self.net, rows["obs"], rows["rewards"], self.net.family

        def run(function, *args, **mode):
            return tf.cast(function(*args, **mode), tf.float32)

        def critic():
            errors = run(net.q_values, obs, rows["actions"], training=True)[0] - rewards
            return tf.reduce_mean(errors**2), net.features.losses

        def actor():
            out = run(net.actor, obs, training=True)
            if family == "DDPG":
                return -tf.reduce_mean(run(net.q_values, obs, out)), net.actor.losses
            if family == "DQN":
                return tf.reduce_mean(
                    (tf.gather(out, rows["actions"], batch_dims=1) - rewards) ** 2
                ) / 2, net.actor.losses
            logp = tf.gather(tf.nn.log_softmax(out), rows["actions"], batch_dims=1)
            if family == "VPG":
                return -tf.reduce_mean(logp * rewards), net.actor.losses
            ratio = tf.exp(logp - rows["action_logp"])
            gain = tf.reduce_mean(tf.minimum(ratio * rewards, tf.clip_by_value(ratio, 0.8, 1.2) * rewards))
            errors = run(net.q_values, obs, np.zeros((8, 1)), training=True)[0] - rewards
            return tf.reduce_mean(errors**2) / 2 - gain, net.actor.losses + net.features.losses

        if family in ("DDPG", "SAC"):
            self._descend("critic", critic, net.critic_variables)
        if family != "SAC":
            self._descend("actor", actor, net.trainable_variables if family == "PPO" else net.actor_variables)

    def _descend(self, name, loss_fn, variables):
        with tf.GradientTape() as tape:
            loss, penalties = loss_fn()
            loss = self.optimizers[name].scale_loss(loss + sum(tf.cast(each, tf.float32) for each in penalties))
        self.optimizers[name].apply(tape.gradient(loss, variables), variables)

    def compared(self, model):
        """The layers whose training this stands for."""
        critic = [model.features, model.head]
        return {"VPG": [model.actor], "DQN": [model.actor], "SAC": critic}.get(model.family, [model.actor, *critic])

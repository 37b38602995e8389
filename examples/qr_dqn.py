"""An off-policy algorithm from public blocks: quantile-regression DQN (Dabney et al. 2018, arXiv:1710.10044).

Replay, priorities, n-step returns, masks, checkpoints and exports come with the blocks.

Usage: python examples/qr_dqn.py [steps]
"""

import sys

import tensorflow as tf
from gymnasium import spaces

import tfrl


class QRDQNConfig(tfrl.OffPolicyConfig):
    lr: tfrl.Schedule = 1e-3
    model: dict = {"fcnet_hiddens": [64, 64]}
    rollout_fragment_length: int = 16
    replay_capacity: int = 100_000
    train_batch_size: int = 64
    training_intensity: float | None = 16.0
    n_step: int = 3
    tau: float = 1.0
    target_network_update_freq: int = 250
    exploration_config: dict = {"type": "EpsilonGreedy"}
    num_quantiles: int = tfrl.option(32, "Points that stand for the distribution of each action's return.", low=2)
    kappa: float = tfrl.option(0.1, "The loss is linear beyond this error.", above=0)


@tfrl.normalized
class QuantileNetwork(tfrl.RLModule):
    """Gives Q quantiles of the return for each of K actions, and acts on their means."""

    def __init__(self, obs_space, action_space, config):
        super().__init__(obs_space, action_space)
        self.shape = int(action_space.n), config.num_quantiles
        # The built-in network takes any observation. Here it has an output for each action and quantile.
        self.body = tfrl.models.QNetwork(obs_space, spaces.Discrete(self.shape[0] * self.shape[1]), config.model)

    def quantiles(self, obs, training=False):
        return tf.reshape(self.body(obs, training=training), [-1, *self.shape])  # [B, K, Q]

    def forward_inference(self, batch):
        return {"action_dist_inputs": tf.reduce_mean(self.quantiles(batch["obs"]), -1)}


def need_discrete(policy, obs_space, action_space, config):
    if not isinstance(action_space, spaces.Discrete):
        raise tfrl.UnsupportedSpaceError(f"QR-DQN needs a Discrete action space, not {action_space}.")


def of_actions(quantiles, actions):
    """[B, K, Q] and [B] -> [B, Q]."""
    return tf.reduce_sum(quantiles * tf.one_hot(actions, quantiles.shape[1])[:, :, None], 1)


@tfrl.normalized
def quantile_loss(policy, model, dist_class, batch):
    """Each quantile is pulled toward each of the target's, harder from the side that its level is nearer."""
    config = policy.config
    taken = of_actions(model.quantiles(batch["obs"], training=True), batch["actions"])  # [B, Q]
    following = policy.target_model.quantiles(batch["new_obs"])
    best = policy.distribution(tf.reduce_mean(following, -1), batch.get("new_action_mask")).mode()
    targets = tfrl.losses.td_targets(batch, of_actions(following, best), config.gamma)  # [B, Q]

    errors = targets[:, None, :] - taken[:, :, None]  # [B, Q of the model, Q of the target]
    levels = (tf.range(config.num_quantiles, dtype=tf.float32)[:, None] + 0.5) / config.num_quantiles
    pulls = tf.abs(levels - tf.cast(errors < 0, tf.float32)) * tfrl.losses.huber(errors, config.kappa) / config.kappa
    row_losses = tf.reduce_sum(tf.reduce_mean(pulls, 2), 1)
    loss = tf.reduce_mean(batch.get("weights", 1.0) * row_losses)
    return tfrl.Loss(loss, {"q_mean": tf.reduce_mean(taken)}, td_error=row_losses)


QRDQNPolicy = tfrl.build_tf_policy(
    "QRDQNPolicy",
    get_default_config=QRDQNConfig,
    validate_spaces=need_discrete,
    make_model=lambda policy, obs_space, action_space, config: QuantileNetwork(obs_space, action_space, config),
    loss_fn=quantile_loss,
    mixins=[tfrl.TargetNetwork, tfrl.Scores],
)


class QRDQN(tfrl.OffPolicyAlgorithm):
    config_class = QRDQNConfig
    policy_class = QRDQNPolicy


if __name__ == "__main__":
    with QRDQN("CartPole-v1", num_envs=4, prioritized_replay=True, seed=0) as qr_dqn:
        qr_dqn.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 40_000)
        print(f"After training: {qr_dqn.evaluate(episodes=10, seed=1)}")

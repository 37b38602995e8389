"""From raw observations to actions, as tensor functions that sampling, `compute_actions` and export share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tfrl.data import control_flow, seeds
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError
from tfrl.exploration.base import Draw, choose, num_rows
from tfrl.models.actor_critic import ActorCritic
from tfrl.models.distributions import ActionDistribution, tfd
from tfrl.models.rl_module import RLModule

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy


def model_batch(policy: "Policy", obs: Any, state: list[tf.Tensor]) -> SampleBatch:
    return policy.codec.encode({"obs": obs, "state_in": list(state)} if state else {"obs": obs})


def forward(
    policy: "Policy", batch: SampleBatch, explore: bool, skip_critic: bool = False
) -> tuple[ActionDistribution, Any]:
    """(the distribution to act from, the model's output) for a network-ready batch."""
    model, hooks, mask = policy.model, policy._hooks, batch.get("action_mask")
    dist_class, model_out = policy.dist_class, None
    if isinstance(model, RLModule):
        run = model.forward_exploration if explore else model.forward_inference
        model_out = control_flow.call(model._forward_actor if skip_critic else run, batch.copy())
        chosen = model.get_exploration_action_dist_cls() if explore else model.get_inference_action_dist_cls()
        dist_class = chosen.bind(None, policy.next_seed)
    elif hooks.action_distribution_fn is None or hooks.extra_action_out_fn is not None:
        model_out = model(batch["obs"])
    if hooks.action_distribution_fn is None:
        return dist_class.bind(mask).from_logits(model_columns(model_out)["action_dist_inputs"]), model_out
    dist = control_flow.call(hooks.action_distribution_fn, policy, model, batch.copy())
    if not isinstance(dist, ActionDistribution):
        if not hasattr(dist, "log_prob"):
            raise ConfigError(f"action_distribution_fn must give a distribution, not {dist!r}.")
        if mask is not None and not isinstance(dist, tfd.Categorical):
            raise ConfigError("With an action_mask, action_distribution_fn must use policy.distribution(inputs, mask).")
        dist = ActionDistribution(dist) if mask is None else policy.distribution(dist.logits_parameter(), mask)
    if mask is not None and dist.mask is None and dist.inputs is not None:
        dist = type(dist).bind(mask).from_logits(dist.inputs)
    return dist, model_out


def model_columns(model_out: Any) -> Mapping[str, Any]:
    if isinstance(model_out, list | tuple):
        raise ConfigError("A plain Keras model must give one tensor. To give more, subclass tfrl.RLModule.")
    if isinstance(model_out, Mapping):
        return SampleBatch(model_out)
    return {} if model_out is None else {"action_dist_inputs": model_out}


def act(
    policy: "Policy",
    obs: Any,
    state: list[tf.Tensor],
    noise: list[tf.Tensor],
    seed: tf.Tensor | None,
    skip_critic: bool = False,
) -> tuple[dict[str, Any], list[tf.Tensor]]:
    """One step for raw `obs` [B, ...]. Without a `seed` it does not explore.

    Returns (columns in the environment's terms, the exploration's next state). `state` is the model's.
    """
    batch = model_batch(policy, obs, state)
    dist, model_out = forward(policy, batch, seed is not None, skip_critic)
    if seed is None:
        best = dist.mode()
        draw = Draw(best, tf.zeros([num_rows(best)]) if policy.codec.is_discrete else None, noise)
    else:
        draw = policy.exploration._draw(dist, noise, seed)
    actions, unclipped = policy.codec.decode_actions(draw.actions)
    given = {} if isinstance(model_out, list | tuple) else model_columns(model_out)
    columns = {"actions": actions}
    if not policy.codec.is_discrete:
        columns["sampled_actions"] = unclipped
    if draw.logp is not None:
        columns["action_logp"] = draw.logp
        if policy.codec.is_discrete:
            columns["action_prob"] = tf.exp(draw.logp)
    if dist.inputs is not None:
        columns["action_dist_inputs"] = dist.inputs
    if "vf_preds" in given:
        columns["vf_preds"] = one_value_each(given["vf_preds"], 1)
    if state:
        columns["state_out"] = tf.nest.flatten(given["state_out"])
    if policy._hooks.extra_action_out_fn is not None:
        batch["actions"] = draw.actions
        extra = control_flow.call(policy._hooks.extra_action_out_fn, policy, batch, model_out)
        if not isinstance(extra, Mapping):
            raise ConfigError(f"extra_action_out_fn must return a dict of columns, not {extra!r}.")
        columns |= tf.nest.map_structure(tf.convert_to_tensor, dict(extra))
    return columns, list(draw.state)


def initial_carry(policy: "Policy", num_envs: int) -> list[list[tf.Tensor]]:
    """[the model's state, the exploration's] at the start of an episode, for each environment."""
    parts = (policy.get_initial_state(), policy.exploration.initial_state())
    return [[tf.repeat(tf.constant(each)[None], num_envs, 0) for each in part] for part in parts]


def step(policy: "Policy", obs: Any, carry: Any, starts: tf.Tensor, explore: bool) -> tuple[dict[str, Any], Any]:
    """`act` as a runner needs it: `carry` restarts where `starts` [N] is true. Returns (columns, next carry)."""
    state, noise = choose(starts, initial_carry(policy, starts.shape[0]), carry)
    # Each variable that a call captures costs time, even if nothing uses what it gives.
    skip_critic = defers_values(policy) and policy._hooks.extra_action_out_fn is None
    seed = seeds.advance(policy._acting_seeds) if explore else None
    columns, noise = act(policy, obs, state, noise, seed, skip_critic)
    if state:
        columns["state_in"] = state
    if defers_values(policy):
        columns.pop("vf_preds", None)
    return columns, [columns.get("state_out", []), noise]


def defers_values(policy: "Policy") -> bool:
    """Whether values are cheaper for a whole fragment afterwards: the critic has layers of its own and no state."""
    return type(policy.model) is ActorCritic and policy.model.critic_tower is not None and not policy.is_recurrent


def one_value_each(values: tf.Tensor, rank: int) -> tf.Tensor:
    """A model's values as [B] or [B, T]. A trailing axis of 1 would broadcast against rewards unnoticed."""
    return tf.squeeze(values, -1) if values.shape.rank == rank + 1 else values

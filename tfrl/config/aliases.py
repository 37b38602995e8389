"""RLlib's older spellings, the keys that mean nothing here, and what an unknown key may have meant."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from tfrl.errors import ConfigError, suggest

ALIASES = {
    "buffer_size": "replay_capacity",
    "lambda": "lambda_",
    "lr_schedule": "lr",
    "entropy_coeff_schedule": "entropy_coeff",
    "num_envs_per_env_runner": "num_envs",
    "num_envs_per_worker": "num_envs",
    "num_rollout_workers": "num_env_runners",
    "num_sgd_iter": "num_epochs",
    "num_steps_sampled_before_learning_starts": "learning_starts",
    "num_workers": "num_env_runners",
    "sgd_minibatch_size": "minibatch_size",
    "timesteps_per_iteration": "min_sample_timesteps_per_reporting",
    "min_sample_timesteps_per_iteration": "min_sample_timesteps_per_reporting",
    "min_iter_time_s": "min_time_s_per_reporting",
    "min_time_s_per_iteration": "min_time_s_per_reporting",
    "optimizer.max_weight_sync_delay": "max_weight_sync_delay",
    "optimizer.num_replay_buffer_shards": "num_replay_buffer_shards",
    "replay_buffer_config.capacity": "replay_capacity",
    "replay_buffer_config.learning_starts": "learning_starts",
    "replay_buffer_config.replay_batch_size": "train_batch_size",
    "replay_buffer_config.alpha": "prioritized_replay_alpha",
    "replay_buffer_config.beta": "prioritized_replay_beta",
    **{
        f"replay_buffer_config.{name}": name
        for name in (
            "prioritized_replay",
            "prioritized_replay_alpha",
            "prioritized_replay_beta",
            "prioritized_replay_eps",
            "replay_buffer_shards_colocated_with_driver",
            "worker_side_prioritization",
        )
    },
}

_DEVICES = "TensorFlow places variables itself; choose devices with CUDA_VISIBLE_DEVICES."
REFUSED = {
    "batch_mode": "VPG samples whole episodes; the other algorithms sample rollout_fragment_length steps.",
    "callbacks": "Pass callbacks to learn(callbacks=[...]), or to the config's callbacks().",
    "clip_actions": "Box actions are always rescaled and clipped to the space's bounds.",
    "count_steps_by": "A step is always one step of the environment, however many agents act in it.",
    "eager_tracing": 'Use compile="eager" to debug; the default is compiled.',
    "evaluation_interval": "Pass tfrl.callbacks.Evaluate(every=...) to learn(callbacks=[...]).",
    "explore": "Training explores and evaluation does not. For neither, use the exploration Greedy.",
    "framework": "tfrl is TensorFlow only. Remove it.",
    "multiagent": "Set policies, policy_mapping_fn and policies_to_train themselves.",
    "no_local_replay_buffer": "Ape-X keeps its replay in shards and the others keep it locally. Remove it.",
    "normalize_actions": "Box actions are always rescaled and clipped to the space's bounds.",
    "num_cpus_per_worker": "Each runner uses one thread. Set num_env_runners.",
    "num_gpus": _DEVICES,
    "num_gpus_per_worker": _DEVICES,
    "observation_filter": "Use normalize_observations=True.",
    "optimizer.debug": "Timings are always reported, under timers. Remove it.",
    "remote_worker_envs": 'Use gym_env_vectorize_mode="async".',
    "replay_buffer_config.type": "Use prioritized_replay=True or False.",
    "target_kl": "Use early_stop_kl to end the epochs early, or kl_coeff and kl_target for a penalty.",
    "train_batch_size": "The batch is num_envs x rollout_fragment_length for each runner. Set those.",
    "use_gae": "GAE is always on; lambda_=1 gives plain returns.",
    "use_kl_loss": "The KL penalty is on where kl_coeff is above 0.",
}
_GROUPS = ("optimizer", "replay_buffer_config")

# Stable-Baselines3's names, which no likeness of spelling leads from. They are not accepted, only recognised.
COUNTERPARTS = {
    "batch_size": ("minibatch_size", "train_batch_size"),
    "clip_range": ("clip_param",),
    "ent_coef": ("entropy_coeff",),
    "gae_lambda": ("lambda_",),
    "learning_rate": ("lr",),
    "max_grad_norm": ("grad_clip",),
    "n_steps": ("n_step", "rollout_fragment_length"),
    "policy_kwargs": ("model",),
    "train_freq": ("rollout_fragment_length",),
}


def advice(name: str, fields: Iterable[str], model_keys: Container[str]) -> str:
    """A sentence that points from an unknown key to what was probably meant."""
    fields = list(fields)
    if name in model_keys:
        return f"It belongs in the model's settings: model={{{name!r}: ...}}."
    if name == "data":
        return "Only an algorithm with a replay takes it. To start another from data, use tfrl.BC.into."
    return suggest(next((field for field in COUNTERPARTS.get(name, ()) if field in fields), name), fields)


def translate(given: Mapping[str, Any], fields: Container[str]) -> dict[str, Any]:
    """`given` under the names of `fields`. What has no meaning is refused; what is unknown is left."""
    flat: dict[str, Any] = {}
    for key, value in given.items():
        if key in _GROUPS and key not in fields and isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            flat[key] = value
    # In RLlib `lr_schedule` overrules `lr`, and None means that there is no schedule.
    for key in ("lr_schedule", "entropy_coeff_schedule"):
        if key in flat and key not in fields and (schedule := flat.pop(key)) is not None:
            flat[ALIASES[key]] = schedule
    result: dict[str, Any] = {}
    for key, value in flat.items():
        name = key if key in fields else ALIASES.get(key, key)
        reason = REFUSED.get(name) or REFUSED.get(str(name).rpartition(".")[2])
        if name not in fields and reason:
            raise ConfigError(f"{key} has no meaning here. {reason}")
        if name in result and result[name] != value:
            raise ConfigError(f"{name} is given twice, under two spellings: {result[name]!r} and {value!r}.")
        result[name] = value
    return result

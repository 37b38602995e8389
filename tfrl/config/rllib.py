"""RLlib's builder calls and older spellings. Each does what it means there, or says what to do instead."""

import logging
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import tfrl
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

_DEVICES = "Choose a device with tf.device or --device, and hide GPUs with CUDA_VISIBLE_DEVICES."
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
# What these calls may ask for without changing anything.
_ALREADY_SO: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_gpus_per_worker", "num_gpus_per_env_runner", "num_learners", "num_learner_workers"), (0,)),
    **dict.fromkeys(("evaluation_num_workers", "evaluation_num_env_runners"), (0,)),
    **dict.fromkeys(("num_cpus_per_worker", "num_cpus_per_env_runner"), (1,)),
    "count_steps_by": ("env_steps",),
    "evaluation_config": (None, {}, {"explore": False}),
    "evaluation_duration_unit": ("episodes",),
    "evaluation_parallel_to_training": (False,),
}
_ADVICE = {
    "api_stack": "tfrl has one way of doing things. Remove the call.",
    "checkpointing": "Set checkpoint_every and log_dir.",
    "experimental": "Remove the call.",
    "offline_data": "Pass data=tfrl.Dataset(...) to BC, IQL, TD3BC, CQL or an off-policy algorithm.",
    "python_environment": "Set environment variables before Python starts.",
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


class NoSuchCall(ConfigError, AttributeError):
    """A builder call that has no meaning here."""


class RLlibCalls:
    """The builder calls of a config. They only set fields, or attach callbacks."""

    # Those of `callbacks` and `evaluation`. They are no field, since a checkpoint holds no code.
    attached_callbacks: dict[str, list[object]]

    def set_fields(self, given: Mapping[str, object]) -> Self:
        raise NotImplementedError

    def build(self, env: object = None, **fields: object) -> "tfrl.Algorithm":
        raise NotImplementedError

    def build_algo(self, env: object = None, **fields: object) -> "tfrl.Algorithm":
        return self.build(env, **fields)

    def rollouts(self, **fields: object) -> Self:
        """`env_runners`, under its older name."""
        return self._set_unless_so(fields)

    reporting = fault_tolerance = multi_agent = rollouts

    def framework(self, framework: str = "tf2", *, eager_tracing: bool = True) -> Self:
        if framework not in ("tf", "tf2", "tfe"):
            raise ConfigError(f"framework cannot be {framework!r}: tfrl is TensorFlow only.")
        return self.set_fields({} if eager_tracing else {"compile": "eager"})

    def resources(self, **fields: object) -> Self:
        """Accepts what is the case already. A policy that is not small learns on the first GPU, if there is one."""
        for name in {"num_gpus", "num_gpus_per_learner", "num_gpus_per_learner_worker"} & fields.keys():
            import tensorflow as tf

            if (asked := fields.pop(name)) != (used := min(len(tf.config.get_visible_devices("GPU")), 1)):
                raise ConfigError(f"{name} is {asked}, but tfrl would use {used}. {REFUSED['num_gpus']}")
        return self._set_unless_so(fields)

    learners = resources

    def debugging(self, *, log_level: str | int | None = None, **fields: object) -> Self:
        """Sets `seed` or any other field, and the level of the logger "tfrl"."""
        if log_level is not None and not isinstance(log_level, int) and log_level not in logging.getLevelNamesMapping():
            raise ConfigError(f"log_level must be DEBUG, INFO, WARN or ERROR, not {log_level!r}.")
        self.set_fields(fields)
        if log_level is not None:
            logging.getLogger("tfrl").setLevel(log_level)
        return self

    def exploration(self, *, explore: bool = True, **fields: object) -> Self:
        return self.set_fields(fields if explore else fields | {"exploration_config": {"type": "Greedy"}})

    def rl_module(self, *, model_config: Mapping[str, object] | None = None, **others: object) -> Self:
        for name in others:
            raise ConfigError(f"{name} has no meaning here. Give a model through make_model, in a policy_class.")
        return self.set_fields({"model": model_config or {}})

    def evaluation(
        self, *, evaluation_interval: int | None = None, evaluation_duration: int = 10, **fields: object
    ) -> Self:
        """Evaluates without exploration, for that many episodes, after every so many calls of `train`."""
        for name, value in fields.items():
            if value not in _ALREADY_SO.get(name, ()):
                raise ConfigError(
                    f"{name}={value!r} has no meaning here. Evaluation plays whole episodes without exploration, in "
                    "this process: see tfrl.callbacks.Evaluate and algorithm.evaluate."
                )
        if not evaluation_interval:
            if evaluation_duration != 10:
                raise ConfigError(
                    "evaluation_duration needs evaluation_interval. Or call algorithm.evaluate(episodes)."
                )
            return self.with_callbacks({"evaluation": []})
        evaluate = tfrl.callbacks.Evaluate(evaluation_interval, evaluation_duration, unit="iterations")
        return self.with_callbacks({"evaluation": [evaluate]})

    def callbacks(self, callbacks_class: object) -> Self:
        """Callbacks for every `train` and `learn`: a `Callback`, its class, or a list of either."""
        given = list(callbacks_class) if isinstance(callbacks_class, list | tuple) else [callbacks_class]
        for each in given:
            if not issubclass(each if isinstance(each, type) else type(each), tfrl.callbacks.Callback):
                raise ConfigError(f"callbacks must subclass tfrl.callbacks.Callback, and {each!r} does not.")
        return self.with_callbacks({"own": given})

    @property
    def all_callbacks(self) -> list[object]:
        return [each for _, group in sorted(self.attached_callbacks.items()) for each in group]

    def with_callbacks(self, by_call: Mapping[str, list[object]]) -> Self:
        """Replaces the callbacks under "evaluation" or "own"."""
        self.set_fields({})  # A frozen config refuses this too.
        vars(self)["attached_callbacks"] = {**self.attached_callbacks, **by_call}
        return self

    def without_callbacks(self) -> Self:
        return self.with_callbacks({"evaluation": [], "own": []})

    def _set_unless_so(self, fields: Mapping[str, object]) -> Self:
        return self.set_fields({name: each for name, each in fields.items() if each not in _ALREADY_SO.get(name, ())})

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _ADVICE:
                raise NoSuchCall(f"RLlib's {name}() has no meaning here. {_ADVICE[name]}")
            raise AttributeError(f"{type(self).__name__} has no field {name!r}.", name=name, obj=self)

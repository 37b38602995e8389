"""RLlib's builder calls. Each does what it means there, or says what to do instead."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import tfrl
from tfrl.config import aliases
from tfrl.errors import ConfigError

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
        """Accepts what is the case already. TensorFlow learns on the first GPU that it sees, or else on the CPU."""
        for name in {"num_gpus", "num_gpus_per_learner", "num_gpus_per_learner_worker"} & fields.keys():
            import tensorflow as tf

            if (asked := fields.pop(name)) != (used := min(len(tf.config.get_visible_devices("GPU")), 1)):
                raise ConfigError(f"{name} is {asked}, but tfrl would use {used}. {aliases.REFUSED['num_gpus']}")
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

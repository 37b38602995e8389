"""`MultiAgentTrainers`: the policies and trainers of a run whose environment has several agents."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import cast

import tensorflow as tf

import tfrl
from tfrl import spaces
from tfrl.config import Config, merge, resolve
from tfrl.config.sections import check_id, parse_ids, parse_mapping
from tfrl.envs.making import SEVERAL_AGENTS
from tfrl.envs.multi_agent import MultiAgentEnvs
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.nests import Columns
from tfrl.policy import saving
from tfrl.policy.policy import Policy
from tfrl.policy.random_policy import RandomPolicy
from tfrl.runners.collector import Collector, env_seed
from tfrl.runners.group import EnvRunnerGroup
from tfrl.runners.multi_agent.collector import MultiAgentCollector, check_fit
from tfrl.runners.multi_agent.mapping import PolicyMapping
from tfrl.runners.multi_agent.sharing import NoRows, PolicyShare, SharedSampler
from tfrl.storage.state import Json, State
from tfrl.training import attributes, policy_specs as specs
from tfrl.training.callbacks import Callbacks
from tfrl.training.evaluation import Evaluation, MultiAgentEvaluator
from tfrl.training.policy_view import PolicyView
from tfrl.training.trainer import Run
from tfrl.training.trainers import MappingFn, Trainers, make_policy

STREAMS = ("acting_seeds", "learning_seeds")


def make_trainers(algorithm: "tfrl.Algorithm", draft: Config, run: Run) -> Trainers:
    """Those that suit the run's environment."""
    return (MultiAgentTrainers if isinstance(run.envs, MultiAgentEnvs) else Trainers)(algorithm, draft, run)


class MultiAgentTrainers(Trainers):
    """All policies share each sample, and `training_step` runs once for each trainer, on a `PolicyView`."""

    def _set_up(self, draft: Config) -> Config:
        self._check_supported(draft)
        self._envs = envs = cast(MultiAgentEnvs, self._run.envs)
        self._views: dict[str, PolicyView] = {}
        self._added: dict[str, Json] = {}  # How `add` was called.
        self._new_rule: object = None  # Of a mapping that `add` was given.
        self._callbacks = Callbacks([])
        # A policy that is added later learns where the first ones do.
        self._scope = tf.distribute.get_strategy().scope if tf.distribute.has_strategy() else contextlib.nullcontext

        shared = draft.get("centralized_critic")
        with_state = any(own.get("centralized_critic", shared) for own in specs.own_settings(draft).values() or [{}])
        envs.prepare(env_seed(draft.drawn_seed), draft.get("action_mask_from_info"), with_state)
        settings, mapping = specs.first_policies(draft, envs)
        found: Columns = {"action_mask_from_info": True} if envs.has_masks_in_info else {}
        self._draft = merge(draft, found=found | {"policies": draft.policies or list(settings)})
        self.config = config = resolve(self._draft)
        for name, own in settings.items():
            self.policies[name] = self._make(name, own, self._draft, mapping)
        for agent in () if callable(mapping.rule) else envs.agents:
            if (name := mapping.policy_of(agent, 0)) in self.policies:
                check_fit(agent, envs.view(agent), name, self.policies[name])
        learners = [name for name, policy in self.policies.items() if not isinstance(policy, RandomPolicy)]
        trained = config.policies_to_train or learners
        specs.check_known(trained, self.policies, "policies_to_train")
        if not trained:
            raise ConfigError("All the policies are RandomPolicy, so there is none to train.")
        _check_trained(self.policies, trained)

        collector, metrics = self._build_collector(), self._algorithm.metrics
        self._run.resources.callback(collector.close)
        self._sampler = SharedSampler(collector, mapping, envs, config, metrics)
        self._whole_group = EnvRunnerGroup(self.policies[trained[0]], self._sampler, metrics, self._sampler.log)
        self._judge = MultiAgentEvaluator(self.policies, config, metrics, envs, collector.restart)
        self._run.resources.callback(self._judge.close)
        for name in self.policies:
            self._join(name, name in trained, is_alone=len(trained) == 1)
        return config

    def _check_supported(self, config: Config) -> None:
        if not self._algorithm.trainer_class.takes_several_agents:
            raise ConfigError(SEVERAL_AGENTS)
        if self._run.workers is not None:
            raise ConfigError("A MultiWorkerMirroredStrategy takes environments with one agent. Use MirroredStrategy.")
        if config.num_env_runners and config.get("max_policy_lag"):
            raise ConfigError("Several agents are not sampled asynchronously. Use PPO, or set num_env_runners=0.")

    def _build_collector(self) -> Collector:
        if not self.config.num_env_runners:
            return MultiAgentCollector(self.policies, self._envs, env_seed(self.config.drawn_seed))
        from tfrl.runners.remote.collector import RayCollector  # Only now is Ray needed.
        from tfrl.runners.remote.worker import EnvRecipe

        make_each = functools.partial(EnvRecipe(self.config).multi_agent_collector, self._envs.state_space is not None)
        return RayCollector(
            self.policies, make_each, self.config, self._algorithm.metrics, self._run.on_worker_failures
        )

    def _make(self, name: str, own: Columns, base: Config, mapping: PolicyMapping) -> Policy:
        specs.refuse_shared(name, own, base)
        view = specs.view_for(name, own, mapping, self._envs)
        # The first policy is seeded as it would be if it were alone.
        seed = seeds.derive(self.config.drawn_seed, 5, len(self.policies)) if self.policies else self.config.seed
        chosen = {key: value for key, value in own.items() if key not in (*specs.SPACES, specs.SAVED_DEFAULTS)}
        fields = {"seed": seed} | own.get(specs.SAVED_DEFAULTS, {}) | chosen
        if isinstance(kind := fields.get("policy_class"), type) and issubclass(kind, RandomPolicy):
            base = kind.get_default_config()
        draft = merge(base, fields).without_callbacks()
        found = {field: self.config[field] for field in specs.SHARED if field in draft and field in self.config}
        # That there are several is all that a policy need know, and a mapping may not be fit to save or send.
        found |= dict.fromkeys(specs.FIELDS) | {"policies": list(self.config["policies"])}
        with self._scope():
            return make_policy(resolve(draft, found=found | {"model": self._critic_settings(name, draft)}), view)

    def _critic_settings(self, name: str, config: Config) -> Json:
        if not config.get("centralized_critic"):
            return {"state_space": None}
        if self._envs.state_space is None:
            raise ConfigError(f"{name!r} cannot have a centralized_critic: none of the first policies has one.")
        return {"state_space": spaces.to_json(self._envs.state_space)}

    def _join(self, name: str, is_trained: bool, is_alone: bool) -> None:
        self._sampler.declare("policies", name)
        if not is_trained:
            return
        algorithm, policy = self._algorithm, self.policies[name]
        # A lone learner reports as in any other run.
        metrics = algorithm.metrics if is_alone else algorithm.metrics.branch(("policies", name))
        self._sampler.shares[name] = share = PolicyShare(self._sampler, name, policy, metrics)
        with self._scope():
            self.by_id[name] = algorithm.trainer_class(policy, metrics, self._run, share)
        self._views[name] = PolicyView(algorithm, self.by_id[name], next(iter(self._views.values()), None))
        self.connect(self._callbacks)

    @property
    def group(self) -> EnvRunnerGroup:
        return super().group if len(self.by_id) == 1 else self._whole_group

    @property
    def env_steps(self) -> int:
        return self._sampler.log.env_steps

    def step(self) -> None:
        """The first policy to sample does so for all, and no sample is left untaken."""
        for view in self._views.values():
            view.own_attributes()  # So each has its buffers before any is filled.
        for name in list(self.by_id):
            self._step_of(name)
        for name, share in list(self._sampler.shares.items()):
            while (behind := len(share.waiting)) and self._step_of(name) < behind:
                pass
        self._sampler.tell_of_episodes()

    def _step_of(self, name: str) -> int:
        """Gives the number of samples that still wait for that policy."""
        share = self._sampler.shares[name]
        share.is_in_step = True
        try:
            with contextlib.suppress(NoRows):
                self._views[name].training_step()
        finally:
            share.is_in_step = False
        return len(share.waiting)

    def connect(self, callbacks: Callbacks) -> None:
        self._callbacks, self._sampler.episode_listeners = (
            callbacks,
            callbacks.listeners("on_episode_end", self._algorithm),
        )
        for name, trainer in self.by_id.items():
            trainer.env_runner_group.listeners = callbacks.listeners("on_sample", self._views[name])

    def add(self, name: str, copy_of: str | None, train: bool, mapping: MappingFn | None, own: Columns) -> Policy:
        parse_ids([*self.policies, check_id(name, "add_policy")], None, "add_policy")
        checked = self._mapping_under(mapping)
        if copy_of is None:
            policy = self._make(name, own, self._draft, checked)
        else:
            specs.check_known([copy_of], self.policies, "copy_of")
            original = self.policies[copy_of]
            like = {key: getattr(original, key) for key in specs.SPACES} | {"policy_class": type(original)}
            policy = self._make(name, like | own, original.config, checked)
            _refuse_sharing({copy_of: original, name: policy}, [copy_of])
            if train:
                streams = {key: value for key, value in policy.get_state().items() if key in STREAMS}
                policy.set_state(original.get_state() | streams)
            else:
                policy.set_weights(original.get_weights())
        _check_trained(self.policies | {name: policy}, [*self.by_id, *[name] * train])
        self.policies[name] = policy
        self._added[name] = {"copy_of": copy_of, "train": train, "own": sorted(own.keys() - {specs.SAVED_DEFAULTS})}
        self._join(name, train, is_alone=False)
        self._sampler.mapping, self._new_rule = checked, self._new_rule if mapping is None else checked.rule
        return policy

    def _mapping_under(self, given: MappingFn | None) -> PolicyMapping:
        rule = parse_mapping(given, None, "policy_mapping_fn")
        return self._sampler.mapping if rule is None else specs.checked_mapping(rule, self._envs)

    def evaluate(self, episodes: int, seed: int, longest: int | None, mapping: MappingFn | None) -> Evaluation:
        return self._judge(episodes, seed, longest, self._mapping_under(mapping))

    def manifest(self) -> Json:
        """Each policy has a manifest of its own in it, as if it had been trained alone."""
        apart = ("policy_class", specs.SAVED_DEFAULTS, *specs.SPACES)  # Each policy's own manifest shows these.
        settings = specs.own_settings(self.config)
        settings = {name: {key: own[key] for key in own if key not in apart} for name, own in settings.items()}
        rule = self.config.policy_mapping_fn if self._new_rule is None else self._new_rule
        is_plain = isinstance(rule, Mapping) and all(isinstance(agent, str | int) for agent in rule)
        config = merge(self.config, found={"policies": settings, "policy_mapping_fn": None if is_plain else rule})
        manifest = saving.described(config.policy_class, config, next(iter(self.policies.values())).parts)
        del manifest["trainable"]  # The first policy's need not be the others'.
        if is_plain and isinstance(rule, Mapping):  # As pairs, since an agent's id may be a number.
            manifest["config"]["policy_mapping_fn"] = [[agent, name] for agent, name in rule.items()]
        manifest["policies"] = [
            {"id": name, "added": self._added.get(name), **saving.described(type(policy), policy.config, policy.parts)}
            for name, policy in self.policies.items()
        ]
        return manifest

    def get_state(self) -> State:
        states: dict[str, State] = {
            name: {"id": name, "policy": each.get_state()} for name, each in self.policies.items()
        }
        for name, trainer in self.by_id.items():
            states[name] |= trainer.get_state() | attributes.get_state(self._views[name].own_attributes(), trainer)
            states[name]["metrics"] = trainer.metrics.get_state()
        return self._sampler.get_state() | {"policies": list(states.values())}

    def set_state(self, state: State) -> None:
        trained = {own["id"]: own for own in state["policies"] if "metrics" in own}
        for own in state["policies"]:
            self.policies[own["id"]].set_state(own["policy"])
        is_same = trained.keys() == self.by_id.keys()
        if not is_same:  # Where a policy's metrics stand depends on which others are trained.
            self._algorithm.metrics.forget("learners", "replay")
        for view in self._views.values():
            view.own_attributes()
        for name in trained.keys() & self.by_id.keys():
            self.by_id[name].metrics.set_state(trained[name]["metrics"] if is_same else [])
            self.by_id[name].set_state(trained[name])
            attributes.set_state(self._views[name], self.by_id[name], trained[name])
        self._sampler.set_state(state)


def _check_trained(policies: Mapping[str, Policy], trained: Sequence[str]) -> None:
    for name in trained:
        if isinstance(policies[name], RandomPolicy):
            raise ConfigError(f"{name!r} is a RandomPolicy, which cannot be trained.")
    _refuse_sharing(policies, trained)


def _refuse_sharing(policies: Mapping[str, Policy], trained: Sequence[str]) -> None:
    """Policies that all learn may share layers. One that must stay as it is may share only frozen ones."""
    moving = {id(each): name for name in trained for each in policies[name].model.trainable_variables}
    for name in policies.keys() - set(trained):
        for shared in moving.keys() & map(id, policies[name].model.trainable_variables):
            raise ConfigError(
                f"{name!r} would change with {moving[shared]!r}, since their models share trainable layers. Make new "
                "ones in make_model."
            )

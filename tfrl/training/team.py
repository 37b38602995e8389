"""`Team`: the policies of an algorithm whose environment has several agents."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfrl import spaces
from tfrl.config import Config, sizes
from tfrl.config.agents import check_id, parse_ids, parse_mapping
from tfrl.config.base import newer_field
from tfrl.envs.games import Games
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.metrics import Metrics
from tfrl.nests import Columns, Nest
from tfrl.policy import saving
from tfrl.policy.policy import Policy, parts_of
from tfrl.policy.random_policy import RandomPolicy
from tfrl.runners.agents.casting import Casting
from tfrl.runners.agents.groups import AgentsGroup, LocalAgents, NoRows
from tfrl.runners.agents.runner import check_fit
from tfrl.runners.group import env_seed_at
from tfrl.storage.state import Arrays, Json, State, prefixed
from tfrl.training import lineup
from tfrl.training.seats import Seats

STREAMS = ("acting_seeds", "learning_seeds")


class Loop(NamedTuple):
    """What a team uses of its algorithm."""

    namespace: Columns
    resolve: Callable[[Config, Columns], Config]  # A config, with further fields set.
    set_up: Callable[[], None]  # This and the next two run with one policy seated.
    get_state: Callable[[], State]
    set_state: Callable[[Json, Arrays], None]
    on_worker_failures: Callable[[list[Nest], list[Nest]], None]


class Team:
    """`config` is the algorithm's, not yet frozen."""

    def __init__(
        self, config: Config, envs: Games, metrics: Metrics, loop: Loop, resources: contextlib.ExitStack
    ) -> None:
        self._envs, self._metrics, self._loop = envs, metrics, loop
        self._seats = Seats(loop.namespace)
        self.policies: dict[str, Policy] = {}
        self._added: dict[str, Json] = {}  # How `add` was called.
        self._new_mapping: object = None
        # A policy that is added later learns where the first ones do.
        self._scope = tf.distribute.get_strategy().scope if tf.distribute.has_strategy() else contextlib.nullcontext

        for name in lineup.FIELDS:
            if not (name in config.options and config.options[name].gives_way):
                raise ConfigError(f"Several agents need the field {name}, which {type(config).__name__} has taken.")
        shared = newer_field(config, "centralized_critic")
        with_state = any(own.get("centralized_critic", shared) for own in lineup.own_settings(config).values() or [{}])
        envs.prepare(env_seed_at(config.drawn_seed, 0, 0), config.get("action_mask_from_info"), with_state)
        if envs.has_masks_in_info:
            config.change_default("action_mask_from_info", True)
        settings, casting = lineup.line_up(config, envs)
        if newer_field(config, "policies") is None:
            config.change_default("policies", list(settings))
        self._base, self.config = config, config.frozen_copy()
        for name, own in settings.items():
            self.policies[name] = self._make(name, own, config, casting)
        for agent in () if callable(casting.rule) else envs.agents:
            if (name := casting.policy_of(agent, 0)) in self.policies:
                check_fit(agent, envs.view(agent), name, self.policies[name])
        learners = [name for name, policy in self.policies.items() if not isinstance(policy, RandomPolicy)]
        trained = newer_field(config, "policies_to_train") or learners
        lineup.check_known(trained, self.policies, "policies_to_train")
        if not trained:
            raise ConfigError("All the policies are RandomPolicy, so there is none to train.")
        _check_trained(self.policies, trained)
        self.group = self._make_group(casting)
        resources.callback(self.group.close)
        self._seats.lobby = {"config": self.config, "metrics": metrics}
        for name in self.policies:
            self._join(name, name in trained, is_alone=len(trained) == 1)

    def _make_group(self, casting: Casting) -> AgentsGroup:
        shared = self.policies, casting, self._metrics, self._envs
        if self.config.num_env_runners == 0:
            return LocalAgents(*shared, self.config.drawn_seed)
        from tfrl.runners.remote.agents import RemoteAgents  # Only now is Ray needed.

        return RemoteAgents(*shared, self.config, self._loop.on_worker_failures)

    def _make(self, name: str, own: Columns, base: Config, casting: Casting) -> Policy:
        lineup.refuse_shared(name, own, base)
        view = lineup.view_for(name, own, casting, self._envs)
        # The first policy is seeded as it would be if it were alone.
        seed = seeds.derive(self.config.drawn_seed, 5, len(self.policies)) if self.policies else self.config.seed
        chosen = {key: value for key, value in own.items() if key not in (*lineup.SPACES, lineup.SAVED_DEFAULTS)}
        fields = {"seed": seed} | own.get(lineup.SAVED_DEFAULTS, {}) | chosen
        if isinstance(kind := fields.get("policy_class"), type) and issubclass(kind, RandomPolicy):
            config = kind.get_default_config().set_fields(fields)
        else:
            config = self._loop.resolve(base, fields).without_callbacks()
            config.change_default("model", {"state_space": self._state_space(name, config)})
        for field in set(lineup.SHARED).intersection(config.options, self.config.options):
            config.change_default(field, self.config[field])
        # That there are several is all that a policy need know, and a mapping may not be fit to save or send.
        config.set_fields(dict.fromkeys(lineup.FIELDS) | {"policies": list(self.config["policies"])})
        sizes.check_batches(config, spaces.nbytes(view.observation_space))
        with self._scope():
            policy = config.policy_class(view.observation_space, view.action_space, config.frozen_copy())
        parts_of(policy).clock.is_owned = True
        return policy

    def _state_space(self, name: str, config: Config) -> Json | None:
        if not newer_field(config, "centralized_critic"):
            return None
        if self._envs.state_space is None:
            raise ConfigError(f"{name!r} cannot have a centralized_critic: none of the first policies has one.")
        return spaces.to_json(self._envs.state_space)

    def _join(self, name: str, is_trained: bool, is_alone: bool) -> None:
        policy, seats = self.policies[name], self._seats
        # A lone learner reports as in any other run.
        metrics = None if not is_trained else self._metrics if is_alone else self._metrics.branch(("policies", name))
        self.group.add(name, metrics)
        if is_trained:
            group = self.group.groups[name]
            group.listeners = self.group.listeners
            seats.add(name, {"policy": policy, "config": policy.config, "metrics": metrics, "env_runner_group": group})
        if not self.group.groups:
            return
        with seats.seating(name if is_trained else next(iter(self.group.groups))):
            seats.hidden = {"policy"} if len(self.policies) > 1 else set()
            if len(self.group.groups) > 1:
                seats.hidden.add("replay")
                seats.lobby["env_runner_group"] = self.group
            if is_trained:
                self._loop.set_up()

    def add(self, name: str, copy_of: str | None, train: bool, mapping: object, own: Columns) -> Policy:
        parse_ids([*self.policies, check_id(name, "add_policy")], None, "add_policy")
        casting = self.casting_under(mapping)
        if copy_of is None:
            policy = self._make(name, own, self._base, casting)
        else:
            lineup.check_known([copy_of], self.policies, "copy_of")
            original = self.policies[copy_of]
            like = {key: getattr(original, key) for key in lineup.SPACES} | {"policy_class": type(original)}
            policy = self._make(name, like | own, original.config, casting)
            _refuse_sharing({copy_of: original, name: policy}, [copy_of])
            if train:
                streams = {key: value for key, value in policy.get_state().items() if key in STREAMS}
                policy.set_state(original.get_state() | streams)
            else:
                policy.set_weights(original.get_weights())
        _check_trained(self.policies | {name: policy}, [*self.group.groups, *[name] * train])
        self.policies[name] = policy
        self._added[name] = {
            "copy_of": copy_of,
            "train": train,
            "own": [key for key in own if key != lineup.SAVED_DEFAULTS],
        }
        self._join(name, train, is_alone=False)
        self.group.casting, self._new_mapping = casting, self._new_mapping if mapping is None else casting.rule
        return policy

    def casting_under(self, mapping: object) -> Casting:
        """By default, the present one."""
        rule = parse_mapping(mapping, None, "policy_mapping_fn")
        return self.group.casting if rule is None else lineup.checked_casting(rule, self._envs)

    @property
    def env_steps(self) -> int:
        seated = self._seats.seated
        return (self.group if seated is None else self.group.groups[seated]).env_steps

    def for_each(self, function: Callable[[], object]) -> None:
        """Calls it with each trained policy seated."""
        for name in list(self.group.groups):
            with self._seats.seating(name):
                function()

    def step(self, training_step: Callable[[], None]) -> None:
        """Runs it for each trained policy. The first to sample does so for all, and no sample is left untaken."""
        self._seats.adopt_replays()
        run = functools.partial(self._step_of, training_step)
        for name in list(self.group.groups):
            run(name)
        for name, group in list(self.group.groups.items()):
            while (behind := len(group.waiting)) and run(name) < behind:
                pass
        self.group.tell_of_episodes()

    def _step_of(self, training_step: Callable[[], None], name: str) -> int:
        """Gives the number of samples that still wait for it."""
        group = self.group.groups[name]
        with self._seats.seating(name), contextlib.suppress(NoRows):
            group.is_in_step = True
            try:
                training_step()
            finally:
                group.is_in_step = False
                parts_of(self.policies[name]).actor.lookahead.drop()  # A callback may now change any policy.
        return len(group.waiting)

    def listen(self, to_samples: list[Nest], to_episodes: list[Nest]) -> None:
        self.group.listeners[:], self.group.episode_listeners = to_samples, to_episodes

    def contents(self) -> State:
        """For a checkpoint. Each policy has a manifest of its own in it, as if it had been trained alone."""
        first = next(iter(self.policies.values()))
        config = self.config.copy()
        apart = ("policy_class", lineup.SAVED_DEFAULTS, *lineup.SPACES)  # Each policy's own manifest shows these.
        config.policies = {
            name: {key: value for key, value in own.items() if key not in apart}
            for name, own in lineup.own_settings(config).items()
        }
        rule = config.policy_mapping_fn if self._new_mapping is None else self._new_mapping
        is_plain = isinstance(rule, Mapping) and all(isinstance(agent, str | int) for agent in rule)
        config.set_fields({"policy_mapping_fn": None if is_plain else rule})
        manifest = saving.described(config.policy_class, config, first)
        if is_plain and isinstance(rule, Mapping):
            manifest["config"]["policy_mapping_fn"] = [[agent, name] for agent, name in rule.items()]
        own_counters = {"metrics": self._metrics.get_state(), "iteration": self._loop.namespace["iteration"]}
        manifest |= {"counters": self.group.get_state() | own_counters, "policies": []}
        arrays: Arrays = {}
        for index, (name, policy) in enumerate(self.policies.items()):
            own, own_arrays = saving.contents(policy)
            if name in self.group.groups:
                with self._seats.seating(name):
                    own["counters"], more = self._loop.get_state()
                own_arrays |= more
            manifest["policies"].append({"id": name, "added": self._added.get(name), **own})
            arrays |= prefixed(f"policies/{index}", own_arrays)
        return manifest, arrays

    def resume(self, counters: Json, by_policy: Mapping[str, State]) -> None:
        """Once the policies have their states."""
        saved, is_same = counters["metrics"], by_policy.keys() == self.group.groups.keys()
        # Where a policy's metrics stand depends on which others are trained.
        self._metrics.set_state([each for each in saved if is_same or each["key"][0] not in ("learners", "replay")])
        self._metrics.end_iteration()
        self._seats.adopt_replays()
        for name in by_policy.keys() & self.group.groups.keys():
            with self._seats.seating(name):
                own, arrays = by_policy[name]
                self._loop.set_state(own if is_same else own | {"metrics": []}, arrays)
        self._loop.namespace["iteration"] = counters["iteration"]
        self.group.set_state(counters)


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

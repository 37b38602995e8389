"""From a config and an environment's agents to the policies: their ids, their spaces, and who plays whom."""

import re
from collections.abc import Callable, Mapping

import gymnasium

from tfrl import spaces
from tfrl.config import Config, rllib
from tfrl.config.sections import DEFAULT_ID, check_id
from tfrl.envs.agent_views import AgentId, AgentView
from tfrl.envs.multi_agent import MultiAgentEnvs
from tfrl.errors import ConfigError, suggest
from tfrl.nests import Columns, Nest
from tfrl.runners.multi_agent.mapping import PolicyMapping

FIELDS = ("policies", "policy_mapping_fn", "policies_to_train")
SPACES = ("observation_space", "action_space")
SAVED_DEFAULTS = "saved_defaults"  # Among a policy's settings: what its class gave it, in the run that is resumed.
# There is one sample and one loop, so these cannot differ between policies.
SHARED = (
    *FIELDS,
    *("env", "env_config", "num_envs", "rollout_fragment_length", "cut_last_sample", "num_episodes_per_train_batch"),
    "data",
    *("gym_env_vectorize_mode", "action_mask_from_info", "num_env_runners", "ray_address", "sample_timeout_s"),
    *("max_num_env_runner_restarts", "total_steps", "log_dir", "checkpoint_every"),
    *("metrics_num_episodes_for_smoothing", "min_sample_timesteps_per_reporting", "min_time_s_per_reporting"),
)
_EPISODES_ASKED = 100  # Of a mapping, to find each policy an agent.


def own_settings(config: Config) -> dict[str, Columns]:
    """The settings that the config gives each policy that it names, by id."""
    given = config.get("policies") or ()
    return {name: dict(given[name]) if isinstance(given, Mapping) else {} for name in given}


def refuse_shared(policy_id: str, own: Columns, config: Config) -> None:
    for name in rllib.translate(own, config.options).keys() & set(SHARED):
        raise ConfigError(f"{name} holds for all policies at once, so {policy_id!r} cannot have its own.")


def first_policies(config: Config, envs: MultiAgentEnvs) -> tuple[dict[str, Columns], PolicyMapping]:
    """(the own settings of each policy that a run begins with, which of them plays each agent)."""
    settings, rule = own_settings(config), config.policy_mapping_fn
    mapping = PolicyMapping(_usual_rule(list(settings), envs), True) if rule is None else checked_mapping(rule, envs)
    if not settings:
        settings = {check_id(mapping.policy_of(agent, 0), "policy_mapping_fn"): {} for agent in envs.agents}
    return settings, mapping


def checked_mapping(rule: Callable[[AgentId, int], str] | Mapping[AgentId, str], envs: MultiAgentEnvs) -> PolicyMapping:
    if isinstance(rule, Mapping) and envs.lists_its_agents:
        for agent in rule.keys() - set(envs.agents):
            raise ConfigError(f"policy_mapping_fn names {agent!r}, which is no agent. The agents are {envs.agents}.")
    return PolicyMapping(rule)


def _usual_rule(ids: list[str], envs: MultiAgentEnvs) -> str | dict[AgentId, str]:
    if len(ids) == 1:
        return ids[0]
    if {str(agent) for agent in envs.agents} <= set(ids):
        return {agent: str(agent) for agent in envs.agents}
    kinds = _kinds(envs)
    # Each kind is named after its first agent: "adversary" for "adversary_0", if that tells them apart.
    full = [re.sub(r"\W+", "_", str(agents[0])).strip("_") for agents in kinds]
    choices = [re.sub(r"_?\d+$", "", name) for name in full], full, [f"policy_{index}" for index in range(len(kinds))]
    names = next(each for each in choices if all(each) and len({name.lower() for name in each}) == len(each))
    if ids and set(ids) != set(names):
        raise ConfigError(f"Say in policy_mapping_fn which of the policies {ids} plays each of {envs.agents}.")
    if len(kinds) == 1:
        return DEFAULT_ID
    return {agent: name for name, agents in zip(names, kinds, strict=True) for agent in agents}


def _kinds(envs: MultiAgentEnvs) -> list[list[AgentId]]:
    """The agents, grouped by their spaces."""
    kinds: dict[str, list[AgentId]] = {}
    for agent in envs.agents:
        both = gymnasium.spaces.Tuple([getattr(envs.view(agent), name) for name in SPACES])
        kind = str([(path, spaces.to_json(leaf)) for path, leaf in spaces.leaves(both)])
        kinds.setdefault(kind, []).append(agent)
    return list(kinds.values())


def view_for(policy_id: str, own: Columns, mapping: PolicyMapping, envs: MultiAgentEnvs) -> AgentView:
    """The spaces of an agent that the policy can play. Only where that is in doubt is the mapping asked."""
    views = [envs.view(agents[0]) for agents in _kinds(envs)]
    for name in own.keys() & set(SPACES):
        wanted = _as_space(own[name], f"The {name} of {policy_id!r}")
        views = [view for view in views if any(spaces.same(wanted, each) for each in _forms(view, name))]
        if not views:
            raise ConfigError(f"The {name} of the policy {policy_id!r} is {wanted}, which no agent has.")
    if len(views) == 1:
        return views[0]
    for episode in range(_EPISODES_ASKED):
        for agent in envs.agents:
            if mapping.policy_of(agent, episode) == policy_id:
                return envs.view(agent)
    raise ConfigError(
        f"The agents differ in their spaces, and policy_mapping_fn gives {policy_id!r} to none of them at first. Name "
        "its observation_space and action_space among its own settings."
    )


def _as_space(given: Nest, name: str) -> gymnasium.Space:
    if not isinstance(given, gymnasium.Space | Mapping):
        raise ConfigError(f"{name} must be a Gymnasium space, not {given!r}.")
    return given if isinstance(given, gymnasium.Space) else spaces.from_json(given)


def _forms(view: AgentView, name: str) -> list[gymnasium.Space]:
    return [view.action_space] if name == "action_space" else [view.observation_space, view.given_space]


def check_known(ids: Nest, known: Mapping[str, object], name: str) -> None:
    for each in ids:
        if each not in known:
            raise ConfigError(f"{name} names {each!r}, which is no policy. {suggest(each, known)}")

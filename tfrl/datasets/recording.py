"""Records a policy, or random actions, in an environment."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from tfrl import nests, spaces
from tfrl.config import Config, Option
from tfrl.data.costs import COSTS, cost_columns
from tfrl.datasets.logged_steps import joined
from tfrl.datasets.validation import EPISODE_ID, REQUIRED_COLUMNS, Spaces
from tfrl.envs.ids import is_id, source_of
from tfrl.envs.making import make_envs, refuse_running_statistics, takes_settings
from tfrl.envs.tasks import shares_env_config
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.memory import refuse_beyond_memory
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.policy.template import build_tf_policy
from tfrl.runners.group import local_collector

_FRAGMENT = 250  # Steps of each environment in one sample.
# Several environments share the cost of acting, but each leaves an unfinished episode.
_STEPS_FOR_EACH_ENV, _MOST_ENVS = 10_000, 8
_RANDOM_CONFIG = {"exploration_config": {"random_timesteps": 2**40}, "model": {"fcnet_hiddens": []}}


@contextlib.contextmanager
def acting_seeded(policy: Policy, seed: int) -> Iterator[None]:
    """Makes the exploration of `policy` draw from `seed`. Afterwards its own random stream goes on where it was."""
    variables, names = policy.parts.variables, ["acting_seeds"]
    before = variables.read(names)
    variables.write({names[0]: seeds.new_stream(seed, 5)}, names)
    try:
        yield
    finally:
        variables.write(before, names)


def check_policy(policy: object) -> None:
    """Raises, with a hint, if a user's argument `policy` is no `Policy`."""
    if not isinstance(policy, Policy):
        hint = " Pass its .policy." if hasattr(policy, "policy") else " tfrl.load_policy reads a saved one."
        raise ConfigError(f"policy must be a tfrl.Policy, not {type(policy).__name__}.{hint}")


def record(
    policy: Policy | None, env: object, steps: int, explore: bool, seed: int | None, costs: list[str] | None
) -> tuple[Columns, Spaces]:
    """The columns and the spaces for `Dataset.record`, which describes the arguments."""
    steps = Option(None, kind=int, low=1).check(steps, "steps")
    seed = Option(None, kind=int | None, low=0).check(seed, "seed")
    if not Option(None, kind=bool).check(explore, "explore") and policy is None:
        raise ConfigError("explore=False needs a policy: without one, every action is random.")
    config = Config() if policy is None else _config_for(policy, env)
    costs = Option(None, kind=list[str] | None).check(costs, "costs")
    names = list(config.get("constraints") or ()) if costs is None else costs
    count = min(max(steps // _STEPS_FOR_EACH_ENV, 1), _MOST_ENVS) if isinstance(env, str) else 1
    with contextlib.closing(make_envs(config.environment(env), count, False)) as envs:
        refuse_running_statistics(envs)
        given = Spaces(envs.observation_space, envs.action_space)
        if policy is None:
            policy = build_tf_policy("Chance")(*given, _RANDOM_CONFIG | {"seed": seed})
        spaces.check_playable(policy, envs)
        size = 2 * steps * spaces.nbytes(given.observation_space)
        refuse_beyond_memory(size, "The recording", f"steps={steps:,}")
        if seed is None:  # Each recording is new, and a seeded program still repeats.
            seed = seeds.derive(*seeds.advance(policy.parts.actor.stream).numpy().tolist())
        collector = local_collector(policy, envs, seeds.derive(seed, 6), explore)
        length, fragments, missing = min(_FRAGMENT, math.ceil(steps / envs.num_envs)), [], steps
        with acting_seeded(policy, seed):
            while missing > 0:
                fragment = collector.collect(length).fragment
                valid = fragment["loss_mask"] & (fragment["loss_mask"].cumsum().reshape(-1, envs.num_envs) <= missing)
                kept = {name: fragment[name] for name in (*REQUIRED_COLUMNS, "new_obs")} | {"loss_mask": valid}
                fragments.append(kept | {COSTS: cost_columns(fragment, names)[COSTS]} if names else kept)
                missing -= int(valid.sum())
    whole = joined(fragments)  # [T, N, ...]
    valid = whole.pop("loss_mask")
    ends = (whole["terminateds"] | whole["truncateds"]) & valid
    whole[EPISODE_ID] = (ends.cumsum(0) - ends) * valid.shape[1] + np.arange(valid.shape[1])
    return nests.map_leaves(lambda leaf: leaf.swapaxes(0, 1)[valid.T], whole), given


def _config_for(policy: Policy, env: object) -> Config:
    """The policy's config, for its settings on masks and lists. Its `env_config` is kept only for its own `env`."""
    check_policy(policy)
    config = policy.config.copy()
    is_own = shares_env_config(config.env, env) and (is_id(env) or takes_settings(source_of(env), config.env_config))
    return config if is_own else config.environment(env_config={})

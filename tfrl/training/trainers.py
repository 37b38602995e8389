"""`Trainers`: the policies of a run, and a trainer for each one that learns."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias, cast

import tfrl
from tfrl import spaces
from tfrl.config import Config, resolve, sizes
from tfrl.config.sections import DEFAULT_ID
from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.nests import Columns
from tfrl.policy import saving
from tfrl.policy.policy import Policy
from tfrl.runners.group import EnvRunnerGroup
from tfrl.spaces.structure import HasSpaces
from tfrl.storage.state import Json, State
from tfrl.training import attributes
from tfrl.training.callbacks import Callbacks
from tfrl.training.evaluation import Evaluation, Evaluator
from tfrl.training.trainer import Run, Trainer

MappingFn: TypeAlias = Callable[[Hashable, int], str] | Mapping[Hashable, str]

_FOR_SEVERAL = "{} is for several agents, and needs a PettingZoo environment."


class Trainers:
    """The case of one agent, with one policy and one trainer. `MultiAgentTrainers` extends it to several.

    Args:
        algorithm: Gives the class of its trainers, its metrics and its `training_step`.
        draft: Its config, as `Trainer.open` left it.
        run: What the trainers share.
    """

    def __init__(self, algorithm: "tfrl.Algorithm", draft: Config, run: Run) -> None:
        self._algorithm, self._run = algorithm, run
        self.policies: dict[str, Policy] = {}
        self.by_id: dict[str, Trainer] = {}  # Of the policies that learn.
        self.config = self._set_up(draft)

    def _set_up(self, draft: Config) -> Config:
        for name in filter(draft.get, ("policies", "policy_mapping_fn", "policies_to_train", "centralized_critic")):
            raise ConfigError(_FOR_SEVERAL.format(name))
        algorithm, config = self._algorithm, resolve(draft)
        self.policies[DEFAULT_ID] = policy = algorithm.build_policy(config, self._run.spaces)
        self.by_id[DEFAULT_ID] = algorithm.trainer_class(policy, algorithm.metrics, self._run)
        self._evaluator = Evaluator(
            policy,
            config,
            algorithm.metrics,
            cast(Envs | TensorEnvs | None, self._run.envs),
            self.group.collector.restart,
        )
        self._run.resources.callback(self._evaluator.close)
        return config

    @property
    def group(self) -> EnvRunnerGroup:
        """What the algorithm shows as its `env_runner_group`."""
        return next(iter(self.by_id.values())).env_runner_group

    @property
    def env_steps(self) -> int:
        return self.group.env_steps

    def step(self) -> None:
        """Runs the algorithm's `training_step` for each trainer."""
        self._algorithm.training_step()

    def connect(self, callbacks: Callbacks) -> None:
        """Lets the callbacks hear of samples and episodes."""
        self.group.listeners = callbacks.listeners("on_sample", self._algorithm)
        self.group.log.listeners = callbacks.listeners("on_episode_end", self._algorithm)

    def add(self, name: str, copy_of: str | None, train: bool, mapping: MappingFn | None, own: Columns) -> Policy:
        raise ConfigError(_FOR_SEVERAL.format("add_policy"))

    def evaluate(self, episodes: int, seed: int, longest: int | None, mapping: MappingFn | None) -> Evaluation:
        if mapping is not None:
            raise ConfigError(_FOR_SEVERAL.format("policy_mapping_fn"))
        return self._evaluator(episodes, seed, longest)

    def manifest(self) -> Json:
        """What a checkpoint says of the policies: their classes, settings and spaces."""
        (policy,) = self.policies.values()
        return saving.described(type(policy), policy.config, policy.parts)

    def get_state(self) -> State:
        (trainer,) = self.by_id.values()
        return (
            {"policy": trainer.policy.get_state()}
            | trainer.get_state()
            | attributes.get_state(vars(self._algorithm), trainer)
        )

    def set_state(self, state: State) -> None:
        (trainer,) = self.by_id.values()
        trainer.policy.set_state(state["policy"])
        trainer.set_state(state)
        attributes.set_state(self._algorithm, trainer, state)


def make_policy(config: Config, given: HasSpaces) -> Policy:
    """A policy whose clock counts the steps of a run."""
    sizes.check_batches(config, spaces.nbytes(given.observation_space))
    policy = config.policy_class(given.observation_space, given.action_space, config)
    policy.parts.clock.is_owned = True
    return policy

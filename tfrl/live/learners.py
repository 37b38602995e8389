"""Makes what `Live` is given into an algorithm that can go live, and resumes that from the folder's checkpoint."""

from pathlib import Path

from tfrl import loading
from tfrl.bandits.algorithms import BanditAlgorithm
from tfrl.bandits.bandit import Bandit
from tfrl.bandits.table_encoding import TableCodec
from tfrl.config import Config, merge
from tfrl.errors import CheckpointError, ConfigError
from tfrl.exploration.epsilon_greedy import EpsilonGreedy
from tfrl.policy.policy import Policy
from tfrl.spaces.structure import HasSpaces
from tfrl.training.algorithm import Algorithm
from tfrl.training.apex import ApexAlgorithm
from tfrl.training.off_policy import OffPolicyTrainer
from tfrl.training.offline import OfflineTrainer


class LiveBandit(BanditAlgorithm):
    """The run around a bandit that came alone, which gives it metrics, callbacks and a `log_dir`."""

    def __init__(self, policy: Bandit) -> None:
        self._given = policy
        config = merge(policy.config, found={"env": None, "env_config": {}, "action_mask_from_info": None})
        super().__init__(config=config, observation_space=policy.observation_space, action_space=policy.action_space)

    def build_policy(self, config: Config, spaces: HasSpaces) -> Policy:
        self._given.parts.clock.is_owned = True
        return self._given


def check_learner(learner: object) -> None:
    """Raises unless `learner` can learn from decisions that an earlier policy made."""
    name = type(learner).__name__
    if isinstance(learner, Bandit):
        return
    if not isinstance(learner, Algorithm):
        hint = " Give the algorithm that holds this policy." if isinstance(learner, Policy) else ""
        raise ConfigError(f"Live takes an off-policy or offline algorithm, or a bandit, not a {name}.{hint}")
    if learner.config.get("policies"):
        raise ConfigError(f"Live is for one agent, and this {name} has several.")
    if isinstance(learner, ApexAlgorithm):
        raise ConfigError(
            f"{name} spreads sampling over runners, and a live system has none. Use DQN or DDPG, with "
            "prioritized_replay=True and n_step=3."
        )
    if not isinstance(learner.trainer, OffPolicyTrainer | OfflineTrainer) and not isinstance(learner.policy, Bandit):
        raise ConfigError(
            f"{name} is on-policy: it learns only from what its present policy did, and a live system's rewards come "
            "late. Use SAC, TD3 or DQN, or subclass tfrl.OffPolicyAlgorithm."
        )


def start_from_data(algorithm: Algorithm) -> None:
    """An algorithm that has had data leaves out the random actions that it starts with by default."""
    trainer, policy = algorithm.trainer, algorithm.policy
    if not (isinstance(trainer, OffPolicyTrainer) and trainer.has_data):
        return
    trainer.learn_from_the_start()
    usual = policy.config.options["exploration_config"].default
    if policy.exploration.random_timesteps == usual.get("random_timesteps"):
        policy.exploration.random_timesteps = 0
    inner = getattr(policy.exploration, "sub_exploration", policy.exploration)
    if isinstance(inner, EpsilonGreedy) and inner.starts_at_random_unasked:
        policy.parts.clock.finish(inner.epsilon)
    policy.parts.compiler.clear()


def resume(algorithm: Algorithm, path: Path, is_opening: bool) -> None:
    """Gives `algorithm` the state in `path`. A bandit gets its arms too, and if it `is_opening`, may have no others."""
    if isinstance(policy := algorithm.policy, Bandit):
        own, columns, before = set(policy.arm_ids().tolist()), _feature_names(policy), policy.get_state()
        loading.restore_policy(policy, path)
        if is_opening and (columns != _feature_names(policy) or (own := own - set(policy.arm_ids().tolist()))):
            problem = f"has the arm {min(own)!r}" if columns == _feature_names(policy) else f"takes {columns!r:.200}"
            policy.set_state(before)
            raise CheckpointError(
                f"This bandit {problem}, unlike the one in {path}. Make it as that one was first made, and add arms "
                "once the Live is open."
            )
    loading.restore(algorithm, path)


def _feature_names(policy: Bandit) -> list[str | int]:
    return [each.name for each in policy.codec.schema.columns] if isinstance(policy.codec, TableCodec) else []

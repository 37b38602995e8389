"""Makes what `Live` is given into an algorithm that can go live, and resumes that from the folder's checkpoint."""

import contextlib
import math
from pathlib import Path

from tfrl import loading
from tfrl.bandits.algorithms import LinTS, LinUCB
from tfrl.bandits.bandit import Bandit
from tfrl.bandits.diagnostics import NUM_LEARNED_KEY, has_learned_all
from tfrl.bandits.exploration import ThompsonSampling
from tfrl.bandits.table_encoding import TableCodec
from tfrl.errors import CheckpointError, ConfigError
from tfrl.exploration.epsilon_greedy import EpsilonGreedy
from tfrl.policy.policy import Policy
from tfrl.resuming import StaleRowsError
from tfrl.storage import checkpoint
from tfrl.training.algorithm import Algorithm
from tfrl.training.apex import ApexAlgorithm
from tfrl.training.off_policy import OffPolicyTrainer
from tfrl.training.offline import OfflineTrainer


def run_around(bandit: Bandit) -> Algorithm:
    """The algorithm that explores as `bandit` does, which is what `tfrl.load` then makes of its checkpoint."""
    return (LinTS if isinstance(bandit.exploration, ThompsonSampling) else LinUCB).around(bandit)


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
    usual, given = policy.config.options["exploration_config"].default, policy.config.exploration_config
    inner = getattr(policy.exploration, "sub_exploration", policy.exploration)
    if ((given.get("sub_exploration") or {}) | given).get("random_timesteps") == usual.get("random_timesteps"):
        policy.exploration.random_timesteps = 0
    if isinstance(inner, EpsilonGreedy) and inner.starts_at_random_unasked:
        policy.parts.clock.finish(inner.epsilon)
    policy.parts.compiler.clear()


def _refuse_to_set_back(algorithm: Algorithm, path: Path) -> None:
    """Raises if the learner in `path` has learned less than `algorithm`, or offline from other data."""
    name = NUM_LEARNED_KEY if isinstance(algorithm.policy, Bandit) else "timestep"
    with checkpoint.opened(path) as (manifest, archive):
        part, counters = archive.under("policy"), manifest.get("counters", {})
        saved = int(part.whole(name)) if name in part.names else math.inf  # Of another kind, which is refused later.
    if (own := int(algorithm.policy.get_state()[name])) > saved:
        raise _replacing(f"has learned from {own:,} steps, and the one in {path} from only {saved:,}")
    if own and isinstance(algorithm.trainer, OfflineTrainer) and algorithm.run_id != counters.get("run_id"):
        digest = algorithm.trainer.get_state().get("data_digest")
        if digest != counters.get("data_digest", digest):
            raise _replacing(f"has learned from other data than the one in {path}")


def _replacing(difference: str) -> CheckpointError:
    return CheckpointError(
        f"This learner {difference}. Opening the folder would replace it by that one. To go live with it, give a new "
        "folder. To resume the folder, make the learner as it was first made."
    )


def resume(algorithm: Algorithm, path: Path, is_opening: bool = False) -> None:
    """Gives `algorithm` the state in `path`. A bandit gets its arms too, and may have no others.

    If the folder `is_opening`, the learner is as the user gave it, and is refused if it would lose what it has learned.
    """
    if is_opening:
        _refuse_to_set_back(algorithm, path)
    if not isinstance(bandit := algorithm.policy, Bandit):
        try:
            loading.restore(algorithm, path)
        except StaleRowsError as error:
            raise CheckpointError(
                f"{error.problem} Go on in a new folder, with the learner that tfrl.load({str(path)!r}, "
                "keep_replay=False, ...) gives for the new settings. It keeps the weights."
            ) from None
        return
    arms, features = set(bandit.arm_ids().tolist()), _feature_names(bandit)
    with contextlib.ExitStack() as on_failure:
        given = bandit.get_state()
        on_failure.callback(bandit.set_state, given)
        loading.restore_policy(bandit, path)  # First, since that brings the saved spaces.
        arms -= set(bandit.arm_ids().tolist())
        if arms or features != _feature_names(bandit):
            problem = f"has the arm {min(arms)!r}" if features == _feature_names(bandit) else f"takes {features!r:.200}"
            raise CheckpointError(
                f"This bandit {problem}, unlike the one in {path}. Make it as that one was first made, and add arms "
                "once the Live is open."
            )
        if is_opening and not has_learned_all(bandit.get_state(), given):
            raise _replacing(f"has learned from rows that the one in {path} has not")
        loading.restore(algorithm, path)
        on_failure.pop_all()


def _feature_names(policy: Bandit) -> list[str | int]:
    return [each.name for each in policy.codec.schema.columns] if isinstance(policy.codec, TableCodec) else []

"""Loading a checkpoint's policies as a command's flags ask, and playing them. TensorFlow is imported only then."""

import argparse
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import tfrl
from tfrl import backend
from tfrl.cli import console, video
from tfrl.config import Config, files
from tfrl.envs.tasks import shares_env_config
from tfrl.errors import CheckpointError, ConfigError
from tfrl.metrics import Metrics
from tfrl.storage.paths import AnyPath
from tfrl.storage.state import Json

if TYPE_CHECKING:
    from tfrl.training.evaluation import Evaluation


class Loader(NamedTuple):
    """A checkpoint, and the values of the flags that `add_loading_flags` adds."""

    path: AnyPath
    manifest: Json
    policy_class: str | None
    verify: bool
    device: str | None

    @classmethod
    def from_flags(cls, args: argparse.Namespace, path: AnyPath, manifest: Json) -> Self:
        return cls(path, manifest, args.policy_class, args.verify, args.device)

    def load(self, policy_id: str | None = None) -> "tfrl.Policy":
        """Loads one policy. Among several, `--policy-class` applies only to those that are not built in."""
        backend.load_tensorflow()
        members, policy_class = self.manifest.get("policies", ()), console.policy_class(self.policy_class)
        if len(members) > 1 and any(own["id"] == policy_id and own["policy"]["built_in"] for own in members):
            policy_class = None
        with backend.device_scope(self.device):
            return tfrl.load_policy(self.path, policy_class=policy_class, policy_id=policy_id, verify=self.verify)


class Episodes(NamedTuple):
    """Which episodes to play. What is None is as the run had it."""

    number: int
    env: str | None
    env_config: Json | None
    max_steps: int | None
    seed: int | None = None
    video: AnyPath | None = None


def add_loading_flags(parser: console.Parser) -> None:
    """Adds the flags of every command that loads a policy."""
    parser.flag("--policy-class", metavar="MODULE:NAME", help=console.POLICY_CLASS_HELP)
    parser.flag("--no-verify", dest="verify", action="store_false", help=console.NO_VERIFY_HELP)
    parser.flag("--device", metavar="NAME", help=console.DEVICE_HELP)


def read_env_config(text: str | None) -> Json | None:
    """The value of `--env-config`."""
    env_config = None if text is None else files.parse(text, "The value of --env-config")
    if text is not None and not isinstance(env_config, dict):
        raise ConfigError(f"--env-config takes a dict, as in '{{size: 5}}', not {text!r}.")
    return env_config


def check_has_env_config(
    manifest: Json, path: AnyPath, env: str | None, advice: str = "Give those settings with --env-config."
) -> None:
    """Raises if `env`, the value of `--env`, is the run's own environment, and its settings were not saved."""
    is_own = env is None or shares_env_config(manifest["config"].get("env"), env)
    if is_own and "env_config" in manifest.get("unsaved_fields", ()):
        raise CheckpointError(
            f"{path} could not hold its env_config, which had an infinity or a Python object in it, so the task that "
            f"it was trained on is not known. {advice}"
        )


def env_to_play(given: str | None, saved: str | None, path: AnyPath) -> str:
    """The environment of `--env`, or else the one that was `saved` in `path`, if a checkpoint may name it."""
    from tfrl.manifests import check_saved_env

    if given is not None:
        console.allow_local_module(given)
        return given
    if saved is None:
        raise CheckpointError(
            f"{path} names no environment to play. Give one with --env: a Gymnasium id, or MODULE:CALLABLE. "
            "Without one, tfrl.ope.compare in Python judges a policy from data."
        )
    check_saved_env(saved, path)
    return saved


def play(loader: Loader, episodes: Episodes, tell: Callable[[str], None] = lambda _: None) -> "Evaluation":
    """Evaluates a checkpoint. `tell` gets the news."""
    backend.load_tensorflow()
    from tfrl.training.evaluation import default_seed

    seed = default_seed(loader.manifest["config"].get("seed") or 0) if episodes.seed is None else episodes.seed
    play_it = _play_multi_agent if "policies" in loader.manifest else _play_single_agent
    with backend.device_scope(loader.device):
        return play_it(loader, episodes, seed, tell)


def _play_single_agent(loader: Loader, episodes: Episodes, seed: int, tell: Callable[[str], None]) -> "Evaluation":
    from tfrl.training.evaluation import Evaluator

    policy = loader.load()
    config = _with_env(policy.config, episodes, loader.path)
    _check_spaces(policy, config, loader.path)
    with contextlib.closing(Evaluator(policy, config, _saved_metrics(loader.manifest))) as evaluator:
        played = evaluator(episodes.number, seed, episodes.max_steps)
    tell(f"{config.env}: {played}")
    if episodes.video is not None:
        tell(f"Video of {video.record(policy, config, seed, episodes.video)}: {episodes.video}")
    return played


def _play_multi_agent(loader: Loader, episodes: Episodes, seed: int, tell: Callable[[str], None]) -> "Evaluation":
    from tfrl.envs.making import make_multi_agent_envs
    from tfrl.training.evaluation import MultiAgentEvaluator
    from tfrl.training.policy_specs import first_policies

    manifest = loader.manifest
    if "policy_mapping_fn" in manifest["unsaved_fields"]:
        raise CheckpointError(
            f"{loader.path} was saved with a Python function as its policy_mapping_fn, so who plays whom is not known. "
            "Evaluate it in Python: tfrl.load(path, policy_mapping_fn=...).evaluate()."
        )
    policies = {own["id"]: loader.load(own["id"]) for own in manifest["policies"]}
    config = _with_env(next(iter(policies.values())).config, episodes, loader.path).copy()
    config.set_fields({"policy_mapping_fn": manifest["config"]["policy_mapping_fn"]})
    with contextlib.closing(make_multi_agent_envs(config, 1, False)) as envs:
        mapping = first_policies(config, envs)[1]
    with contextlib.closing(MultiAgentEvaluator(policies, config, _saved_metrics(manifest))) as evaluator:
        played = evaluator(episodes.number, seed, episodes.max_steps, mapping)
    tell(f"{config.env}: {played}")
    if episodes.video is not None:
        tell(f"Video of {video.record_multi_agent(policies, mapping, config, seed, episodes.video)}: {episodes.video}")
    return played


def _saved_metrics(manifest: Json) -> Metrics:
    metrics = Metrics()
    metrics.set_state(manifest.get("counters", {}).get("metrics", []))
    return metrics


def _with_env(config: Config, episodes: Episodes, path: AnyPath) -> Config:
    """A saved config, with the environment of `--env` if that is another, and with any `--env-config`."""
    env = env_to_play(episodes.env, config.env, path)
    saved = config.env_config if shares_env_config(config.env, env) else {}
    return config.copy().environment(env, env_config=saved if episodes.env_config is None else episodes.env_config)


def _check_spaces(policy: "tfrl.Policy", config: Config, path: AnyPath) -> None:
    from tfrl import spaces
    from tfrl.envs.making import make_envs

    with contextlib.closing(make_envs(config, 1, False)) as envs:
        for name in ("observation_space", "action_space"):
            # A policy that learned from data may have spaces that were only guessed.
            is_unfit = not isinstance(config, tfrl.OfflineConfig) or spaces.misfit(policy, envs) == name
            if is_unfit and not spaces.same(getattr(envs, name), getattr(policy, name)):
                raise CheckpointError(
                    f"The {name} of {config.env} is {getattr(envs, name)}, but {path} was saved with "
                    f"{getattr(policy, name)}."
                )

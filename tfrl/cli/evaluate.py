"""`tfrl evaluate`: plays a saved policy. It loads no replay, starts no Ray and writes no logs."""

import argparse
import contextlib
from typing import TYPE_CHECKING

import tfrl
from tfrl.cli import arguments, quiet, video
from tfrl.cli.arguments import Parser, number
from tfrl.config import Config
from tfrl.errors import CheckpointError
from tfrl.storage import checkpoint
from tfrl.storage.paths import AnyPath
from tfrl.storage.state import Json

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy

SUMMARY = "Play a checkpoint without exploration, and report its mean return."


def run(words: list[str]) -> int:
    parser = Parser(
        "tfrl evaluate",
        SUMMARY,
        examples=["tfrl evaluate runs/cartpole --episodes 100", "tfrl evaluate runs/cartpole --video cartpole.mp4"],
    )
    parser.add_argument("path", type=arguments.path, metavar="PATH", help="A run's folder, or a checkpoint.")
    parser.flag("--episodes", type=number(int, 1), default=10, metavar="N", help="How many to play. (default: 10)")
    parser.flag("--seed", type=number(int, 0), metavar="N", help="Seeds the episodes. (default: the run's, plus 1)")
    parser.flag("--max-episode-steps", type=number(int, 1), metavar="N", help=arguments.LIMIT_HELP)
    parser.flag("--env", metavar="ENV", help="An id or a MODULE:CALLABLE with the same spaces. (default: the run's)")
    parser.flag("--video", type=arguments.path, metavar="FILE", help="Record one episode as .mp4, .webm or .gif.")
    parser.flag("--policy-class", metavar="MODULE:NAME", help=arguments.POLICY_CLASS_HELP)
    given = parser.read(words)
    path = arguments.checkpoint_in(given.path)
    manifest = checkpoint.read_manifest(path)  # A wrong path need not wait for TensorFlow.
    if given.video is not None:
        video.check_writable(given.video)
    with quiet.tensorflow():
        from tfrl.training.evaluation import Evaluator

        if "policies" in manifest:
            return _play_several(given, path, manifest)
        policy = tfrl.load_policy(path, policy_class=arguments.policy_class(given.policy_class))
        config = _with_env(policy, given.env, path)
        seed = config.drawn_seed + 1 if given.seed is None else given.seed
        with contextlib.closing(Evaluator(policy, config)) as evaluate:
            print(f"{config.env}: {evaluate(given.episodes, seed, given.max_episode_steps)}", flush=True)
        if given.video is not None:
            print(f"Video of {video.record(policy, config, seed, given.video)}: {given.video}")
    return 0


def _play_several(given: argparse.Namespace, path: AnyPath, manifest: Json) -> int:
    from tfrl.envs.making import make_games
    from tfrl.training.evaluation import MultiAgentEvaluator
    from tfrl.training.policy_specs import first_policies

    if "policy_mapping_fn" in manifest["unsaved_fields"]:
        raise CheckpointError(
            f"{path} was saved with a Python function as its policy_mapping_fn, so who plays whom is not known. "
            "Evaluate it in Python: tfrl.load(path, policy_mapping_fn=...).evaluate()."
        )
    policies = arguments.load_policies(path, arguments.policy_ids(manifest), given.policy_class)
    config = _with_name(next(iter(policies.values())).config, given.env, path).copy()
    config.set_fields({"policy_mapping_fn": manifest["config"]["policy_mapping_fn"]})
    with contextlib.closing(make_games(config, 1, False)) as envs:
        mapping = first_policies(config, envs)[1]
    seed = manifest["config"]["seed"] + 1 if given.seed is None else given.seed
    with contextlib.closing(MultiAgentEvaluator(policies, config)) as evaluate:
        print(f"{config.env}: {evaluate(given.episodes, seed, given.max_episode_steps, mapping)}", flush=True)
    if given.video is not None:
        print(f"Video of {video.record_several(policies, mapping, config, seed, given.video)}: {given.video}")
    return 0


def _with_name(config: Config, env: str | None, path: AnyPath) -> Config:
    """The config with the environment to play."""
    from tfrl.loading import check_saved_env

    saved = config.env
    if env is None and saved is None:
        raise CheckpointError(f"{path} names no Gymnasium id to play. Give one with --env.")
    if env is None:
        check_saved_env(saved, path)
    elif env != saved:
        config = config.copy().environment(env, env_config={})
    arguments.allow_local_module(env)
    return config


def _with_env(policy: "Policy", env: str | None, path: AnyPath) -> Config:
    """The policy's config with the environment to play, once that is known to fit."""
    from tfrl import spaces
    from tfrl.envs.making import make_envs

    config = _with_name(policy.config, env, path)
    with contextlib.closing(make_envs(config, 1, False)) as envs:
        for name in ("observation_space", "action_space"):
            # A policy that learned from data may have spaces that were only guessed.
            is_unfit = not isinstance(config, tfrl.OfflineConfig) or spaces.misfit(policy, envs) == name
            if is_unfit and not spaces.same(getattr(envs, name), getattr(policy, name)):
                raise CheckpointError(
                    f"The {name} of {config.env} is {getattr(envs, name)}, but {path} was saved with "
                    f"{getattr(policy, name)}."
                )
    return config

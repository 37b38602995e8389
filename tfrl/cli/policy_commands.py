"""`tfrl evaluate`, `export` and `record`: the commands that load a checkpoint's policy, and no replay or Ray."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import tfrl
from tfrl import backend
from tfrl.cli import console, video
from tfrl.cli.console import Parser, number, say
from tfrl.cli.run_results import final_seed
from tfrl.config import Config, files
from tfrl.errors import CheckpointError, ConfigError
from tfrl.metrics import Metrics
from tfrl.storage import checkpoint
from tfrl.storage.paths import AnyPath
from tfrl.storage.state import Json

if TYPE_CHECKING:
    from tfrl.training.evaluation import Evaluation

_DEFAULT_NAMES = {"saved_model": "saved_model", "onnx": "model.onnx", "litert": "model.tflite"}


def evaluate_parser() -> Parser:
    """The arguments of `tfrl evaluate`."""
    description = f"""{evaluate.__doc__}

The number after +- is the standard deviation of the episodes' returns. It says how much episodes differ, not how
certain the mean is. Only the policy is loaded: there is no replay and no Ray, and no logs are written."""
    examples = ["tfrl evaluate runs/cartpole --episodes 100", "tfrl evaluate runs/cartpole --video cartpole.mp4"]
    parser = _parser("evaluate", description, examples)
    flag = parser.flag
    flag("--episodes", type=number(int, 1), default=10, metavar="N", help="How many to play. (default: 10)")
    flag(
        "--seed",
        type=number(int, 0),
        metavar="N",
        help="Seeds the episodes. (default: that of the run's final evaluation, or without one the run's seed plus 1)",
    )
    flag("--max-episode-steps", type=number(int, 1), metavar="N", help=console.EPISODE_LIMIT_HELP)
    flag("--env", metavar="ENV", help=f"{console.OTHER_ENV_HELP} (default: the run's)")
    flag("--env-config", metavar="DICT", help="The environment's settings, as in '{size: 5}'. (default: the run's)")
    flag(
        "--video",
        type=console.path,
        metavar="FILE",
        help="Record one episode, up to 10,000 steps, as .mp4, .webm or .gif. It needs the extra `video`. For Atari it "
        "shows the 84x84 grey frames that the policy sees.",
    )
    return parser


def evaluate(words: list[str]) -> int:
    """Play a checkpoint without exploration, and report its mean return."""
    args = evaluate_parser().read(words)
    manifest = checkpoint.read_manifest(args.path)  # A wrong path need not wait for TensorFlow.
    args.env_config = read_env_config(args.env_config)
    if args.env_config is None:
        check_has_env_config(manifest, args.path, args.env)
    if args.seed is None:
        args.seed = final_seed(args.path)
    if args.video is not None:
        video.check_writable(args.video)
    play(args, manifest, say)
    return 0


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
    is_own = env is None or manifest["config"].get("env", env) == env
    if is_own and "env_config" in manifest.get("unsaved_fields", ()):
        raise CheckpointError(
            f"{path} could not hold its env_config, which had an infinity or a Python object in it, so the task that "
            f"it was trained on is not known. {advice}"
        )


def play(args: argparse.Namespace, manifest: Json, tell: Callable[[str], None] = lambda _: None) -> "Evaluation":
    """Evaluates the checkpoint that has this `manifest`, as the `args` of `tfrl evaluate` ask. `tell` gets the news."""
    backend.load_tensorflow()
    with backend.device_scope(args.device):
        return (_evaluate_multi_agent if "policies" in manifest else _evaluate_single_agent)(args, manifest, tell)


def _saved_metrics(manifest: Json) -> Metrics:
    metrics = Metrics()
    metrics.set_state(manifest.get("counters", {}).get("metrics", []))
    return metrics


def _evaluate_single_agent(args: argparse.Namespace, manifest: Json, tell: Callable[[str], None]) -> "Evaluation":
    from tfrl.training.evaluation import Evaluator

    policy = tfrl.load_policy(args.path, policy_class=console.policy_class(args.policy_class), verify=args.verify)
    config = _with_env(policy.config, args)
    _check_spaces(policy, config, args.path)
    seed = config.drawn_seed + 1 if args.seed is None else args.seed
    with contextlib.closing(Evaluator(policy, config, _saved_metrics(manifest))) as evaluator:
        played = evaluator(args.episodes, seed, args.max_episode_steps)
    tell(f"{config.env}: {played}")
    if args.video is not None:
        tell(f"Video of {video.record(policy, config, seed, args.video)}: {args.video}")
    return played


def _evaluate_multi_agent(args: argparse.Namespace, manifest: Json, tell: Callable[[str], None]) -> "Evaluation":
    from tfrl.envs.making import make_multi_agent_envs
    from tfrl.training.evaluation import MultiAgentEvaluator
    from tfrl.training.policy_specs import first_policies

    if "policy_mapping_fn" in manifest["unsaved_fields"]:
        raise CheckpointError(
            f"{args.path} was saved with a Python function as its policy_mapping_fn, so who plays whom is not known. "
            "Evaluate it in Python: tfrl.load(path, policy_mapping_fn=...).evaluate()."
        )
    policies = {own["id"]: _load_policy(args, manifest, own["id"]) for own in manifest["policies"]}
    config = _with_env(next(iter(policies.values())).config, args).copy()
    config.set_fields({"policy_mapping_fn": manifest["config"]["policy_mapping_fn"]})
    with contextlib.closing(make_multi_agent_envs(config, 1, False)) as envs:
        mapping = first_policies(config, envs)[1]
    seed = manifest["config"]["seed"] + 1 if args.seed is None else args.seed
    with contextlib.closing(MultiAgentEvaluator(policies, config, _saved_metrics(manifest))) as evaluator:
        played = evaluator(args.episodes, seed, args.max_episode_steps, mapping)
    tell(f"{config.env}: {played}")
    if args.video is not None:
        tell(f"Video of {video.record_multi_agent(policies, mapping, config, seed, args.video)}: {args.video}")
    return played


def _with_env(config: Config, args: argparse.Namespace) -> Config:
    """A saved config, with the environment of `--env` if that is another, and with any `--env-config`."""
    env = _env_to_play(args, config.env)
    if args.env_config is not None:
        return config.copy().environment(env, env_config=args.env_config)
    return config if env == config.env else config.copy().environment(env, env_config={})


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


def export_parser() -> Parser:
    """The arguments of `tfrl export`."""
    parser = _parser(
        "export",
        f"{export.__doc__}\n\nThe result is run in its own runtime and compared with the policy before it is written.",
        ["tfrl export runs/cartpole models/cartpole/1", "tfrl export runs/cartpole --format onnx"],
    )
    parser.add_argument(
        "target",
        type=console.path,
        nargs="?",
        metavar="OUT",
        help="Where to write. (default: saved_model, model.onnx or model.tflite, beside the checkpoint; for "
        "DIR/best, best_saved_model and so on)",
    )
    parser.flag("-o", "--out", type=console.path, metavar="OUT", help="Another way to give OUT.")
    parser.flag(
        "--format",
        type=lambda text: text.lower().replace("-", "_"),
        choices=list(_DEFAULT_NAMES),
        help="What to write. (default: onnx for a name in .onnx, litert for one in .tflite, and otherwise saved_model)",
    )
    parser.flag(
        "--policy-id",
        metavar="ID",
        help="One of several policies. (default: each, in OUT/ID, or from a version such as models/1 in models/ID/1)",
    )
    return parser


def export(words: list[str]) -> int:
    """Write a checkpoint's policy for serving: SavedModel, ONNX or LiteRT."""
    parser = export_parser()
    args = parser.read(words)
    if args.target and args.out and args.target != args.out:
        parser.error("OUT is given twice.")
    manifest = checkpoint.read_manifest(args.path)  # A wrong path need not wait for TensorFlow.
    ids = [own["id"] for own in manifest.get("policies", ())]
    out = args.target or args.out or _default_export_path(args, has_several=len(ids) > 1)
    # Only the suffix of a path that was given may choose the format. One that is made here may end in a policy's id.
    format = args.format if args.target or args.out else args.format or "saved_model"
    backend.load_tensorflow()
    from tfrl.export.writing import destination, destinations, write_each

    if len(ids) > 1 and args.policy_id is None:
        write_each({each: _load_policy(args, manifest, each).export_model for each in ids}, out, format=format)
        written = ", ".join(map(str, destinations(ids, out, format).values()))
        say(f"Wrote {written}, and checked each against its policy.")
    else:
        _load_policy(args, manifest, args.policy_id).export_model(out, format=format)
        say(f"Wrote {destination(out, format)[0]}, and checked it against the policy.")
    return 0


def _default_export_path(args: argparse.Namespace, has_several: bool) -> AnyPath:
    """A path beside the checkpoint. Several policies share a folder that is named after the format."""
    path = args.path.resolve() if args.path.name in ("", "..") else args.path
    format = args.format or "saved_model"
    name = format if has_several else _DEFAULT_NAMES[format]
    # Only a run's own checkpoint takes the plain name, so that exporting `best` does not replace its export.
    out = path.parent / (name if path.name == "checkpoint" else f"{path.name}_{name}")
    return out / (args.policy_id + Path(_DEFAULT_NAMES[format]).suffix) if has_several and args.policy_id else out


def record_parser() -> Parser:
    """The arguments of `tfrl record`."""
    examples = [
        "tfrl record runs/pendulum --steps 100_000 --out data/pendulum",
        "tfrl record --random --env Pendulum-v1 --out data/random",
    ]
    parser = _parser("record", record.__doc__, examples, needs_path=False)
    flag = parser.flag
    flag("-o", "--out", type=console.path, metavar="DIR", required=True, help="The data set's folder.")
    flag("--steps", type=number(int, 1), default=10_000, metavar="N", help="How many to record. (default: 10,000)")
    flag("--env", metavar="ENV", help=f"{console.OTHER_ENV_HELP} (default: the run's)")
    flag(
        "--seed", type=number(int, 0), metavar="N", help="Seeds the episodes and the exploration. (default: a new one)"
    )
    flag("--greedy", action="store_true", help="Do not explore.")
    flag("--random", action="store_true", help="Take uniform actions, in place of PATH. Needs --env.")
    flag("--overwrite", action="store_true", help="Replace an earlier data set in DIR.")
    return parser


def record(words: list[str]) -> int:
    """Play a checkpoint, or random actions, and save the steps as a data set."""
    parser = record_parser()
    args = parser.read(words)
    if args.random == (args.path is not None):
        parser.error("give either PATH or --random.")
    if args.random and (args.env is None or args.greedy or args.policy_class):
        parser.error("--random needs --env, and has no use for --greedy or --policy-class.")
    # The folder is checked now, so that no steps are played in vain.
    checkpoint.check_replaceable(args.out, checkpoint.DATA_SET)
    if (args.out / checkpoint.MANIFEST).exists() and not args.overwrite:
        raise CheckpointError(f"{args.out} already holds a data set. Replace it with --overwrite, or save elsewhere.")
    saved_env = None
    if not args.random:
        manifest = checkpoint.read_manifest(args.path)
        if (saved_env := manifest["config"].get("env")) is not None:
            check_has_env_config(manifest, args.path, args.env, "Give --env a function that makes that environment.")
    backend.load_tensorflow()
    policy_class = console.policy_class(args.policy_class)
    with backend.device_scope(args.device):
        policy = None if args.random else tfrl.load_policy(args.path, policy_class=policy_class, verify=args.verify)
    data = tfrl.Dataset.record(
        policy, _env_to_play(args, saved_env), args.steps, explore=not args.greedy, seed=args.seed
    )
    data.save(args.out)
    say(f"{data}\nSaved: {args.out}")
    return 0


def _parser(command: str, description: str | None, examples: list[str], needs_path: bool = True) -> Parser:
    """A parser with the arguments that all three commands have."""
    parser = Parser(f"tfrl {command}", description, examples)
    nargs = None if needs_path else "?"
    parser.add_argument("path", type=_checkpoint, nargs=nargs, metavar="PATH", help="A run's folder, or a checkpoint.")
    add_loading_flags(parser)
    return parser


def add_loading_flags(parser: Parser) -> None:
    """Adds the flags of every command that loads a policy."""
    parser.flag("--policy-class", metavar="MODULE:NAME", help=console.POLICY_CLASS_HELP)
    parser.flag("--no-verify", dest="verify", action="store_false", help=console.NO_VERIFY_HELP)
    parser.flag("--device", metavar="NAME", help=console.DEVICE_HELP)


def _checkpoint(text: str) -> AnyPath:
    """An argument type for a checkpoint, which a run's folder may stand for."""
    folder = console.path(text)
    is_run = not (folder / checkpoint.MANIFEST).exists() and (folder / "checkpoint").is_dir()
    return folder / "checkpoint" if is_run else folder


def _load_policy(args: argparse.Namespace, manifest: Json, policy_id: str | None) -> "tfrl.Policy":
    """Loads one policy. Among several, `--policy-class` applies only to those that are not built in."""
    members, policy_class = manifest.get("policies", ()), console.policy_class(args.policy_class)
    is_built_in = len(members) > 1 and any(own["id"] == policy_id and own["policy"]["built_in"] for own in members)
    with backend.device_scope(args.device):
        return tfrl.load_policy(
            args.path, policy_class=None if is_built_in else policy_class, policy_id=policy_id, verify=args.verify
        )


def _env_to_play(args: argparse.Namespace, saved: str | None) -> str:
    """The environment of `--env`, or else the `saved` one if a checkpoint may name it."""
    from tfrl.loading import check_saved_env

    if args.env is not None:
        console.allow_local_module(args.env)
        return args.env
    if saved is None:
        raise CheckpointError(f"{args.path} names no Gymnasium id to play. Give one with --env.")
    check_saved_env(saved, args.path)
    return saved

"""`tfrl evaluate`, `export` and `record`: the commands that load a checkpoint's policy, and no replay or Ray."""

import argparse
from pathlib import Path

import tfrl
from tfrl import backend
from tfrl.cli import console, playing, video
from tfrl.cli.console import Parser, number, say
from tfrl.errors import CheckpointError
from tfrl.storage import checkpoint
from tfrl.storage.paths import AnyPath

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
        help="Seeds the episodes. (default: that of the run's final evaluation)",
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
    env_config = playing.read_env_config(args.env_config)
    if env_config is None:
        playing.check_has_env_config(manifest, args.path, args.env)
    if args.video is not None:
        video.check_writable(args.video)
    episodes = playing.Episodes(args.episodes, args.env, env_config, args.max_episode_steps, args.seed, args.video)
    playing.play(playing.Loader.from_flags(args, args.path, manifest), episodes, say)
    return 0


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

    loader = playing.Loader.from_flags(args, args.path, manifest)
    if len(ids) > 1 and args.policy_id is None:
        write_each({each: loader.load(each).export_model for each in ids}, out, format=format)
        written = ", ".join(map(str, destinations(ids, out, format).values()))
        say(f"Wrote {written}, and checked each against its policy.")
    else:
        loader.load(args.policy_id).export_model(out, format=format)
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
    if args.random and (args.env is None or args.greedy or args.policy_class or args.device):
        parser.error("--random needs --env, and has no use for --greedy, --policy-class or --device.")
    # The folder is checked now, so that no steps are played in vain.
    checkpoint.check_replaceable(args.out, checkpoint.DATA_SET)
    if (args.out / checkpoint.MANIFEST).exists() and not args.overwrite:
        raise CheckpointError(f"{args.out} already holds a data set. Replace it with --overwrite, or save elsewhere.")
    policy = saved_env = None
    if not args.random:
        manifest = checkpoint.read_manifest(args.path)
        if len(manifest.get("policies", ())) > 1:
            raise CheckpointError(f"{args.path} has several policies, and a data set is of one agent.")
        if (saved_env := manifest["config"].get("env")) is not None:
            advice = "Give --env a function that makes that environment."
            playing.check_has_env_config(manifest, args.path, args.env, advice)
        policy = playing.Loader.from_flags(args, args.path, manifest).load()
    backend.load_tensorflow()
    env = playing.env_to_play(args.env, saved_env, args.path)
    data = tfrl.Dataset.record(policy, env, args.steps, explore=not args.greedy, seed=args.seed)
    data.save(args.out)
    say(f"{data}\nSaved: {args.out}")
    return 0


def _parser(command: str, description: str | None, examples: list[str], needs_path: bool = True) -> Parser:
    """A parser with the arguments that all three commands have."""
    parser = Parser(f"tfrl {command}", description, examples)
    nargs = None if needs_path else "?"
    parser.add_argument("path", type=_checkpoint, nargs=nargs, metavar="PATH", help="A run's folder, or a checkpoint.")
    playing.add_loading_flags(parser)
    return parser


def _checkpoint(text: str) -> AnyPath:
    """An argument type for a checkpoint, which a run's folder may stand for."""
    folder = console.path(text)
    is_run = not (folder / checkpoint.MANIFEST).exists() and (folder / "checkpoint").is_dir()
    return folder / "checkpoint" if is_run else folder

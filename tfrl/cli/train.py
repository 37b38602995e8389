"""`tfrl train`: starts or resumes a run from flags, a config file and a preset."""

import argparse
import contextlib
import re
import signal
import warnings
from collections.abc import Callable
from pathlib import Path

import tfrl
from tfrl import backend, migrations, registry
from tfrl.callbacks import Callback, EarlyStopping, Evaluate
from tfrl.cli import config_flags, console, run_results, table_flags
from tfrl.cli.autosave import Autosave, GracefulStop, RunFolder, handling_signals
from tfrl.cli.console import Parser, note, number, say
from tfrl.cli.multi_seed import MultiSeedRun
from tfrl.config import Config, files
from tfrl.config.options import same_setting
from tfrl.errors import CheckpointError, ConfigError, suggest
from tfrl.metrics import Results, readable
from tfrl.storage import checkpoint
from tfrl.storage.paths import AnyPath, locate
from tfrl.storage.state import Json
from tfrl.training import presets

# "apex-dqn": "ApexDQN"
_ALGORITHMS = {
    name.lower().replace("apex", "apex-"): name for name in (*registry.ALGORITHMS, *registry.OFFLINE_ALGORITHMS)
}
_EVALUATION_FLAGS = ("eval_every", "eval_episodes", "eval_max_episode_steps")
# These are no config fields, and a resumed run has them again all the same.
_SAVED_FLAGS = ("checkpoint_minutes", *_EVALUATION_FLAGS, "keep_best", "stop_at_return", "patience")


def own_parser() -> Parser:
    """The arguments of `tfrl train`, other than the fields of the config."""
    parser = Parser(
        "tfrl train",
        f"""{train.__doc__}

Settings come from the algorithm's defaults, then the preset, then the config file, then the flags; the later one wins.
Every config field is a flag too, and `tfrl train ALGO --help` lists them. `--data PATH` gives a data set or a table to
learn from, or for an off-policy algorithm fills its replay.

In the final evaluation, the number after +- is the standard deviation of the episodes' returns.""",
        usage="%(prog)s ALGO ENV [--out DIR] [flags]",
        examples=[
            "tfrl train ppo CartPole-v1 --out runs/cartpole",
            "tfrl train ppo Acrobot-v1 --out runs/acrobot --lr 1e-3 --model.fcnet-hiddens 128 128",
            "tfrl train ppo CartPole-v1 --out runs/cartpole --resume --total-steps 200_000",
            "tfrl train iql --data logs.h5 --out runs/iql",
            "tfrl train iql --data orders.csv --features stock --action kg --reward profit --episode shop --time day",
        ],
    )
    parser.add_argument("algorithm", metavar="ALGO", nargs="?", help=f"One of {', '.join(_ALGORITHMS)}, in any case.")
    parser.add_argument(
        "env_id",
        metavar="ENV",
        nargs="?",
        help="An id of Gymnasium or PettingZoo; MODULE:ID, which imports MODULE first, from the current folder if it "
        "is not installed; or MODULE:CALLABLE, a class or a function that makes an environment. A registered id of "
        "that name wins. An algorithm that learns from data needs ENV only to evaluate.",
    )
    flag = parser.flag
    flag("-o", "--out", type=console.path, metavar="DIR", help="The run's folder. (default: runs/ALGO-ENV)")
    flag("--env", metavar="ENV", help="Another way to give ENV.")
    flag("--config", type=console.path, metavar="FILE", help="A YAML file of config fields.")
    flag(
        "--preset",
        metavar="NAME",
        help="Start from this task's preset. Its schedules keep their steps when you change --total-steps. "
        "(default: that of ENV, if it has one)",
    )
    flag("--no-preset", action="store_true", help="Start from the algorithm's defaults.")
    flag("--policy-class", metavar="MODULE:NAME", help=f"{console.POLICY_CLASS_HELP} Its fields become flags.")
    flag("--no-verify", dest="verify", action="store_false", help=console.NO_VERIFY_HELP)
    flag("--device", metavar="NAME", help=console.DEVICE_HELP)
    flag(
        "--seeds",
        type=number(int, 0),
        nargs="+",
        metavar="N",
        help="Train each of these in DIR/seed-N, and sum them up at the end. Each has a process of its own, and as "
        "many run at once as there are cores. With --resume, a seed that had not begun does so.",
    )
    flag(
        "--resume",
        action="store_true",
        help="Go on from DIR/checkpoint, up to total_steps counted from the first start. The checkpoint's settings "
        "take the preset's place. It also remembers --log-dir, --checkpoint-minutes, the table's columns, and the "
        "flags for evaluation and stopping, which the value `none` turns off. ENV may be left out, unless it names a "
        "module of yours.",
    )
    flag(
        "--keep-replay",
        action=argparse.BooleanOptionalAction,
        help="With --resume and another task or reward: whether replay's rows stay.",
    )
    flag(
        "--overwrite",
        action="store_true",
        help="Replace an earlier run in DIR. Only tfrl's own files are removed, and only once the new run has been "
        "set up.",
    )
    flag(
        "--checkpoint-minutes",
        type=number(float, 0),
        default=3.0,
        metavar="X",
        help="Save DIR/checkpoint this often, after the iteration that is under way. 0: only when the run ends. "
        "(default: 3)",
    )
    flag("--eval-every", type=number(int | None, 1), metavar="STEPS", help="Evaluate this often while training.")
    flag(
        "--eval-episodes",
        type=number(int, 0),
        default=10,
        metavar="N",
        help="Episodes in each evaluation, and in the final one. 0: do not evaluate. (default: 10)",
    )
    flag("--eval-max-episode-steps", type=number(int | None, 1), metavar="N", help=console.EPISODE_LIMIT_HELP)
    flag(
        "--keep-best",
        action=argparse.BooleanOptionalAction,
        help="Keep the best evaluated checkpoint in DIR/best. Needs --eval-every.",
    )
    flag(
        "--stop-at-return",
        type=number(float | None),
        metavar="X",
        help="Stop at this mean return: that of evaluation with --eval-every, and otherwise that of training.",
    )
    flag(
        "--patience",
        type=number(int | None, 1),
        metavar="STEPS",
        help="Stop once that return has not risen for so many steps.",
    )
    table_flags.add(parser)
    return parser


def train(words: list[str]) -> int:
    """Train an algorithm; leave a checkpoint, a SavedModel and logs."""
    args, config = _parse(words)
    folder = _run_folder(args)
    with backend.device_scope(args.device):
        return MultiSeedRun(words, args.seeds, folder).run() if args.seeds else _run(words, args, config, folder)


def _run(words: list[str], args: argparse.Namespace, config: Config, folder: RunFolder) -> int:
    if args.bandit_log is not None:
        return _fit_bandit(args, config, folder)
    if args.resume:
        args, config = _parse(words, folder.saved_flags())
        folder = _run_folder(args)
    callbacks, stop = _callbacks(args, folder), GracefulStop()
    with contextlib.ExitStack() as signals, contextlib.ExitStack() as on_early_end:
        signals.enter_context(handling_signals(stop.handle))
        algorithm = _resume(args, config, folder) if args.resume else _start(args, config, folder)
        signals.enter_context(handling_signals(stop.handle))  # Starting Ray replaces the handler of SIGTERM.
        flags = _changed_flags(args, _SAVED_FLAGS) | {
            "log_dir": None if folder.logs == folder.out else str(folder.logs.resolve())
        }
        autosave = Autosave(algorithm, folder.out, args.checkpoint_minutes, _resume_command(args, algorithm), flags)
        on_early_end.callback(_close_quietly, algorithm)
        on_early_end.callback(autosave.say_how_to_resume)
        with autosave:
            stop.learn(algorithm, [*callbacks, autosave])
        if stop.signal is None and algorithm.env_steps < algorithm.config.total_steps:
            say("Stopped early: the return reached --stop-at-return, or ran out of --patience.")
        if args.eval_every and folder.best.exists():
            say(f"Best checkpoint: {folder.best}")
        if stop.signal is not None:
            name = signal.Signals(stop.signal).name
            say(f"Stopped by {name}. To write this checkpoint's SavedModel: tfrl export {folder.out}")
            return 128 + stop.signal
        on_early_end.pop_all()
    with algorithm:
        algorithm.export(folder.saved_model)
        say(f"SavedModel: {folder.saved_model}")
        played = None
        if args.eval_episodes and algorithm.config.env is not None:
            played = algorithm.evaluate(args.eval_episodes, max_episode_steps=args.eval_max_episode_steps)
            say(f"Final evaluation: {played}")
    run_results.write_result(folder.checkpoint, played, args.eval_max_episode_steps)
    return 0


def _parse(words: list[str], saved: Json | None = None) -> tuple[argparse.Namespace, Config]:
    """The arguments, and the algorithm's default config. The `saved` flags of a run that resumes are the defaults.

    Beside the parser's own, the arguments hold `algorithm_class`, `is_offline`, the fields of the config file and of
    the flags as `layers`, and the `env`, `data` and `log_dir` that any of those names. For a bandit that
    learns from a table, `bandit_log` holds the arguments of `from_logs`.
    """
    parser, name = own_parser(), _find_algorithm(words)
    options, is_bandit = Config.options, name in ("LinUCB", "LinTS")
    title = "config fields of most algorithms (`tfrl train ALGO --help` has all of one's, with defaults)"
    if name is not None:  # The algorithm and the policy class decide which flags there are.
        backend.load_tensorflow()
        algorithm_class = getattr(tfrl, name)
        config = algorithm_class.get_default_config()
        config.training(policy_class=_find_policy_class(words) or algorithm_class.policy_class)
        options, title = config.options, f"config fields of {name}"
    if is_bandit:
        parser.flag("--data", metavar="PATH", help="A CSV or Parquet table of logged decisions, in place of ENV.")
    if "-h" in words or "--help" in words:
        config_flags.add_help(parser, options, title, defaults=name is not None)
        parser.print_help()
        parser.exit()
    flags, rest = config_flags.extract(words, options, parser.flags)
    parser.set_defaults(**{name: each for name, each in (saved or {}).items() if name in _SAVED_FLAGS})
    args = parser.read(rest)
    is_complete = saved is not None or not args.resume
    if args.algorithm is None:
        parser.error(f"name an algorithm and an environment. The algorithms are {', '.join(_ALGORITHMS)}.")
    if name is None:
        parser.error(f"there is no algorithm {args.algorithm!r}. {suggest(args.algorithm, _ALGORITHMS)}")
    problems = {
        f"the algorithm comes first, before {args.algorithm!r}.": _algorithm_named(args.algorithm) != name,
        "the environment is given twice.": args.env and args.env_id and args.env != args.env_id,
        "give --preset or --no-preset, not both.": args.preset and args.no_preset,
        "give --resume or --overwrite, not both.": args.resume and args.overwrite,
        "--keep-best needs --eval-every, to tell which is best.": is_complete
        and args.keep_best
        and not args.eval_every,
        "--keep-replay and --no-keep-replay need --resume.": args.keep_replay is not None and not args.resume,
        "--eval-every needs --eval-episodes of 1 or more.": args.eval_every and not args.eval_episodes,
        "give --seed or --seeds, not both.": args.seeds and "seed" in flags,
        "--seeds has a seed twice.": args.seeds and len(set(args.seeds)) < len(args.seeds),
        "give --seeds once, with all the seeds.": sum(word.partition("=")[0] == "--seeds" for word in words) > 1,
    }
    for message, applies in problems.items():
        if applies:
            parser.error(message)

    from_file = config_flags.nested(files.read(args.config)) if args.config else {}
    args.algorithm_class, args.is_offline = algorithm_class, issubclass(algorithm_class, tfrl.OfflineAlgorithm)
    args.layers, fields = [from_file, flags], from_file | flags
    args.env, data = args.env_id or args.env or from_file.get("env"), args.data if is_bandit else fields.get("data")
    table = table_flags.read(parser, args, data, is_bandit)
    args.data, args.bandit_log = _data_path(data), table if is_bandit else None
    if table is not None and not is_bandit:
        flags["data"] = table
    args.log_dir = options["log_dir"].check(
        fields.get("log_dir", (saved or {}).get("log_dir") or config.log_dir), "log_dir"
    )
    if not isinstance(args.env, str | None):
        raise ConfigError(f"env must be a Gymnasium id, not {args.env!r}.")
    console.allow_local_module(args.env)
    return args, config


def _data_path(data: object) -> object:
    return data.get("table") if isinstance(data, dict) else data


def _algorithm_named(word: str) -> str | None:
    plain = re.sub("[-_+]", "", word.lower())
    return next((name for name in _ALGORITHMS.values() if name.lower() == plain), None)


def _find_algorithm(words: list[str]) -> str | None:
    """The class that ALGO names, picked out before the flags are known."""
    for before, word in zip(["", *words], words, strict=False):
        is_value = before in ("-o", "--out", "--config", "--log-dir", "--data") or word.startswith("-")
        if not is_value and (name := _algorithm_named(word)) is not None:
            return name
    return None


def _find_policy_class(words: list[str]) -> "type[tfrl.Policy] | None":
    parser = Parser("tfrl train", add_help=False)
    parser.add_argument("--policy-class")
    return console.policy_class(parser.parse_known_args(words)[0].policy_class)


def _run_folder(args: argparse.Namespace) -> RunFolder:
    """The folder of `--out`, or else `log_dir`, or else one that is named after the algorithm and its task."""
    logs = None if args.log_dir is None else locate(args.log_dir)
    task = args.env or args.preset or (args.data is not None and locate(str(args.data)).name)
    if args.resume and not (args.out or logs or task):
        raise ConfigError("--resume needs --out, the folder of the run to go on with.")
    name = re.sub(r"[^\w.]+", "-", f"{re.sub('[-_]', '', args.algorithm.lower())}-{task}")
    out = args.out or logs or Path("runs", name)
    return RunFolder(out, logs or out)


def _start(args: argparse.Namespace, config: Config, folder: RunFolder) -> "tfrl.Algorithm":
    """Builds the algorithm of a new run, and removes an earlier run if `--overwrite` allows it."""
    if args.is_offline and args.data is None:
        raise ConfigError(f"Name the data, as in: tfrl train {args.algorithm} --data PATH")
    if args.env is None and args.preset is None and not args.is_offline:
        raise ConfigError(f"Name an environment, as in: tfrl train {args.algorithm} CartPole-v1")
    env, preset, source = args.env, None, "its default settings"
    if args.preset:
        preset, source = presets.get_preset(args.algorithm_class, args.preset), f"the preset {args.preset}"
        env = env or preset["env"]
    elif not args.no_preset:
        preset = env and presets.find_preset(args.algorithm_class, env)
        source = f"the preset {env}" if preset else f"{source} (it has no preset for this task)"
        env = preset["env"] if preset else env  # A preset may have a short name for its environment.
    _configure(config, [preset or {}, *args.layers, {"env": env}], folder)
    earlier = _earlier_run(args, folder)
    _check_can_evaluate(args, env)
    algorithm = args.algorithm_class(config=config)
    for part, remove in earlier.items():  # Only now, so that a mistyped command costs no earlier run.
        remove(part)
    say(f"Training {type(algorithm).__name__} on {env or args.data} from {source}, with seed {algorithm.config.seed}.")
    if args.is_offline:
        say(str(algorithm.data))
    return algorithm


def _earlier_run(args: argparse.Namespace, folder: RunFolder) -> dict[AnyPath, Callable[[AnyPath], None]]:
    earlier = folder.earlier_run()
    if earlier and not args.overwrite:
        raise CheckpointError(
            f"{next(iter(earlier)).parent} already holds a run. Go on with it with --resume, replace it with "
            "--overwrite, or choose another --out."
        )
    return earlier


def _fit_bandit(args: argparse.Namespace, config: Config, folder: RunFolder) -> int:
    """Fits a bandit on a table at once, so that there are no steps to log, evaluate or resume."""
    unused = [console.dashed(f"--{name}") for name in _changed_flags(args, (*_SAVED_FLAGS, "preset", "resume"))]
    for name in unused + ["ENV"] * bool(args.env):
        raise ConfigError(f"A bandit fits all of --data at once, so it takes no {name}.")
    for layer in args.layers:
        config_flags.apply(config, layer)
    earlier, log = _earlier_run(args, folder), dict(args.bandit_log)
    policy = config.policy_class.from_logs(log.pop("table"), **log, config=config)
    for part, remove in earlier.items():
        remove(part)
    policy.save(folder.checkpoint)
    policy.export_model(folder.saved_model)
    say(f"Fitted {args.algorithm_class.__name__} on {args.data}, with {len(policy.arm_ids()):,} arms.")
    say(f"Checkpoint: {folder.checkpoint}")
    say(f"SavedModel: {folder.saved_model}")
    return 0


def _resume(args: argparse.Namespace, config: Config, folder: RunFolder) -> "tfrl.Algorithm":
    """Loads the run's checkpoint, with the settings that the config file and the flags change."""
    if not (folder.checkpoint / checkpoint.MANIFEST).exists():
        raise CheckpointError(f"There is no checkpoint to resume in {folder.out}. To start a run, leave out --resume.")
    manifest = migrations.migrated(checkpoint.read_manifest(folder.checkpoint))
    saved_name, saved_env = manifest.get("algorithm", {}).get("name", "a policy alone"), manifest["config"].get("env")
    name, env = args.algorithm_class.__name__, args.env or saved_env
    if saved_name != name or saved_env not in (None, env):
        raise CheckpointError(
            f"{folder.out} holds {saved_name} on {saved_env or 'an environment object'}, so it cannot go on as "
            f"{name} on {env}."
        )
    before = config.with_saved_fields(manifest["config"]).to_dict()
    _configure(config, args.layers, folder)
    changes = {field: value for field, value in config.to_dict().items() if not same_setting(value, before[field])}
    changes.pop("env", None)
    _check_can_evaluate(args, env)
    policy_class = config.policy_class if args.policy_class else None
    algorithm = tfrl.load(
        folder.checkpoint,
        args.env,
        policy_class=policy_class,
        keep_replay=args.keep_replay,
        verify=args.verify,
        **changes,
    )
    steps, total = algorithm.env_steps, algorithm.config.total_steps
    task = env or _data_path(algorithm.config.get("data"))
    say(f"Resuming {name} on {task} at step {steps:,}, with the checkpoint's settings.")
    if steps >= total:
        say(f"It has done its {total:,} steps already. To train further, raise --total-steps.")
    return algorithm


def _configure(config: Config, layers: list[Json], folder: RunFolder) -> None:
    for layer in (*layers, {"log_dir": str(folder.logs)}):
        config_flags.apply(config, layer)
    if config.checkpoint_every is not None and folder.logs.resolve() != folder.out.resolve():
        raise ConfigError("checkpoint_every saves in log_dir, where --resume would not look. Leave log_dir out.")


def _changed_flags(args: argparse.Namespace, names: tuple[str, ...]) -> Json:
    """The values of those of `names` that are not at their defaults."""
    parser = own_parser()
    return {name: value for name in names if (value := getattr(args, name)) != parser.get_default(name)}


def _resume_command(args: argparse.Namespace, algorithm: "tfrl.Algorithm") -> list[str]:
    """The command line that goes on with this run, without `--out` and `--resume`."""
    words = ["tfrl", "train", args.algorithm, *filter(None, [algorithm.config.env])]
    # A checkpoint must not choose what is imported, or where this process connects.
    for flag, value in (("--policy-class", args.policy_class), ("--ray-address", algorithm.config.ray_address)):
        words += [] if value is None else [flag, value]
    return words + ([] if args.device is None else ["--device", args.device])


def _check_can_evaluate(args: argparse.Namespace, env: str | None) -> None:
    for name, value in _changed_flags(args, _EVALUATION_FLAGS).items():
        if value and args.is_offline and env is None:
            raise ConfigError(f"{console.dashed(f'--{name}')} needs an environment to evaluate in. Name ENV.")


def _callbacks(args: argparse.Namespace, folder: RunFolder) -> list[Callback]:
    """The callbacks that the flags for evaluation and early stopping ask for."""
    callbacks: list[Callback] = []
    if args.eval_every is not None:
        best_path, longest = folder.best if args.keep_best else None, args.eval_max_episode_steps
        evaluate = Evaluate(args.eval_every, args.eval_episodes, best_path=best_path, max_episode_steps=longest)
        callbacks += [evaluate, _ShowEvaluations()]
    if args.stop_at_return is not None or args.patience is not None:
        if args.is_offline and args.eval_every is None:
            raise ConfigError("Training on data plays no episodes: --stop-at-return and --patience need --eval-every.")
        callbacks.append(EarlyStopping(args.stop_at_return, patience=args.patience))
    return callbacks


class _ShowEvaluations(Callback):
    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        latest = result.get("evaluation", {})
        if latest.get("env_steps") == algorithm.env_steps:
            mean, best = readable(latest["episode_return_mean"]), readable(latest["best_return_mean"])
            note(f"Evaluation at step {algorithm.env_steps:,}: {mean} (best {best})")


def _close_quietly(algorithm: "tfrl.Algorithm") -> None:
    # Environments that were cut off in a step, or whose processes have ended, complain when they are closed.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        algorithm.close()

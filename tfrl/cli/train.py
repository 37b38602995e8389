"""`tfrl train`: from flags to a run folder."""

import argparse
import contextlib
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tfrl
from tfrl import registry
from tfrl.callbacks import Callback, EarlyStopping, Evaluate
from tfrl.cli import arguments, fields, quiet
from tfrl.cli.arguments import Parser, number
from tfrl.cli.interruption import Interruption
from tfrl.cli.run_folder import RunFolder
from tfrl.config import Config, Option, files
from tfrl.errors import CheckpointError, ConfigError, DataError, NonFiniteError, suggest
from tfrl.storage import checkpoint
from tfrl.training import presets

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

SUMMARY = "Train an algorithm; leave a checkpoint, a SavedModel and logs."

# "apex-dqn": "ApexDQN"
_ALGORITHMS = {name.lower().replace("apex", "apex-"): name for name in registry.ALGORITHMS}


def _parser() -> Parser:
    parser = Parser(
        "tfrl train",
        f"{SUMMARY}\nSettings come from the preset, then the config file, then the flags; the later one wins.",
        usage="%(prog)s ALGO ENV [--out DIR] [flags]",
        examples=[
            "tfrl train ppo CartPole-v1 --out runs/cartpole",
            "tfrl train ppo Acrobot-v1 --out runs/acrobot --lr 1e-3 --model.fcnet-hiddens 128 128",
            "tfrl train ppo CartPole-v1 --out runs/cartpole --resume --total-steps 200_000",
        ],
    )
    parser.add_argument("algorithm", metavar="ALGO", nargs="?", help=f"One of {', '.join(_ALGORITHMS)}.")
    parser.add_argument("env_id", metavar="ENV", nargs="?", help="A Gymnasium id; MODULE:ID imports MODULE first.")
    flag = parser.flag
    flag("-o", "--out", type=arguments.path, metavar="DIR", help="The run's folder. (default: runs/ALGO-ENV)")
    flag("--env", metavar="ENV", help="Another way to give ENV.")
    flag("--config", type=arguments.path, metavar="FILE", help="A YAML file of config fields.")
    flag("--preset", metavar="NAME", help="Start from this task's preset. (default: that of ENV, if it has one)")
    flag("--no-preset", action="store_true", help="Start from the algorithm's defaults.")
    flag("--policy-class", metavar="MODULE:NAME", help=arguments.POLICY_CLASS_HELP)
    flag("--resume", action="store_true", help="Go on from DIR/checkpoint, with its settings, up to total_steps.")
    flag("--overwrite", action="store_true", help="Replace an earlier run in DIR.")
    flag("--eval-every", type=number(int, 1), metavar="STEPS", help="Evaluate this often while training.")
    flag(
        "--eval-episodes",
        type=number(int, 0),
        default=10,
        metavar="N",
        help="Episodes in each evaluation, and in the final one. 0: do not evaluate. (default: 10)",
    )
    flag("--keep-best", action="store_true", help="Keep the best evaluated checkpoint in DIR/best.")
    flag(
        "--stop-at-return",
        type=number(float),
        metavar="X",
        help="Stop at this mean return: that of evaluation with --eval-every, and otherwise that of training.",
    )
    flag("--patience", type=number(int, 1), metavar="STEPS", help="Stop once that return has not risen for so long.")
    return parser


def run(words: list[str]) -> int:
    parser = _parser()
    name = _find_algorithm(words)
    if name is None:
        title = "config fields of most algorithms (`tfrl train ALGO --help` has all of one's, with defaults)"
        _show_help_if_asked(parser, words, Config.options, title, defaults=False)
        given = parser.read(fields.take(words, Config.options, parser.flags)[1])
        if given.algorithm is not None:
            parser.error(f"there is no algorithm {given.algorithm!r}. {suggest(given.algorithm, _ALGORITHMS)}")
        parser.error(f"name an algorithm and an environment. The algorithms are {', '.join(_ALGORITHMS)}.")
    with quiet.tensorflow():
        algorithm_class = getattr(tfrl, name)
        policy_class = arguments.policy_class(_early_value("--policy-class", words))
        config = algorithm_class.get_default_config()
        config.training(policy_class=policy_class or algorithm_class.policy_class)
        _show_help_if_asked(parser, words, config.options, f"config fields of {name}", defaults=True)
        flags, rest = fields.take(words, config.options, parser.flags)
        given = parser.read(rest)
        _check_flags(parser, given, name)
        layers = [fields.nested(files.read(given.config)) if given.config else {}, flags]
        with Interruption() as interruption:
            start = _resumed if given.resume else _started
            algorithm, folder, callbacks = start(algorithm_class, config, layers, given)
            try:
                _train(algorithm, folder, callbacks, interruption)
            except BaseException:
                _close_whatever_is_left(algorithm)
                raise
            if interruption.signal is not None:
                _close_whatever_is_left(algorithm)
                print(
                    f"Stopped by {signal.Signals(interruption.signal).name}. Go on with --resume, or write this "
                    f"checkpoint's SavedModel with: tfrl export {folder.out}"
                )
                return 128 + interruption.signal
        with algorithm:
            algorithm.export(folder.saved_model)
            print(f"SavedModel: {folder.saved_model}", flush=True)
            if given.eval_episodes:
                print(f"Final evaluation: {algorithm.evaluate(given.eval_episodes)}")
    return 0


def _algorithm_named(word: str) -> str | None:
    plain = re.sub("[-_]", "", word.lower())
    return next((name for name in registry.ALGORITHMS if name.lower() == plain), None)


def _find_algorithm(words: list[str]) -> str | None:
    """ALGO decides which flags there are, so it is picked out before they are read."""
    for before, word in zip(["", *words], words, strict=False):
        is_value = before in ("-o", "--out", "--config", "--log-dir") or word.startswith("-")
        if not is_value and (name := _algorithm_named(word)) is not None:
            return name
    return None


def _early_value(flag: str, words: list[str]) -> str | None:
    parser = Parser("tfrl train", add_help=False)
    parser.add_argument(flag, dest="value")
    return parser.parse_known_args(words)[0].value


def _show_help_if_asked(
    parser: Parser, words: list[str], options: dict[str, Option], title: str, defaults: bool
) -> None:
    if "-h" in words or "--help" in words:
        fields.add_help(parser, options, title, defaults)
        parser.print_help()
        parser.exit()


def _check_flags(parser: Parser, given: argparse.Namespace, name: str) -> None:
    problems = {
        f"the algorithm comes first, before {given.algorithm!r}.": _algorithm_named(given.algorithm or "") != name,
        "the environment is given twice.": given.env and given.env_id and given.env != given.env_id,
        "give --preset or --no-preset, not both.": given.preset and given.no_preset,
        "give --resume or --overwrite, not both.": given.resume and given.overwrite,
        "--keep-best needs --eval-every, to tell which is best.": given.keep_best and not given.eval_every,
        "--eval-every needs --eval-episodes of 1 or more.": given.eval_every and not given.eval_episodes,
    }
    for message, applies in problems.items():
        if applies:
            parser.error(message)


def _started(
    algorithm_class: Any, config: Config, layers: list[dict[str, Any]], given: argparse.Namespace
) -> tuple["Algorithm", RunFolder, list[Callback]]:
    from tfrl.export import writing as export

    env = _named_env(layers, given)
    if env is None and given.preset is None:
        raise ConfigError(f"Name an environment, as in: tfrl train {given.algorithm} CartPole-v1")
    preset_name = None if given.no_preset else given.preset or env
    preset = None
    if preset_name is not None:
        preset = (presets.get_preset if given.preset else presets.find_preset)(algorithm_class, preset_name)
    if preset is not None and (env is None or not given.preset):
        env = preset["env"]
    for layer in (preset or {}, *layers, {"env": env}):
        fields.apply(config, layer)
    folder = _folder(config.log_dir, given, str(env))
    _log_in(folder, config)
    earlier = folder.earlier_run()
    if earlier and not given.overwrite:
        raise CheckpointError(
            f"{earlier[0].parent} already holds a run. Go on with it with --resume, replace it with --overwrite, "
            "or choose another --out."
        )
    export.check_replaceable(folder.saved_model)
    callbacks = _callbacks(given, folder)
    algorithm = algorithm_class(config=config)
    folder.remove(earlier)  # Only now, so that a mistyped command costs no earlier run.
    source = f"the preset {preset_name}" if preset is not None else "its default settings"
    if preset is None and not given.no_preset:
        source += " (it has no preset for this task)"
    print(f"Training {algorithm_class.__name__} on {env} from {source}, with seed {algorithm.config.seed}.", flush=True)
    return algorithm, folder, callbacks


def _resumed(
    algorithm_class: Any, config: Config, layers: list[dict[str, Any]], given: argparse.Namespace
) -> tuple["Algorithm", RunFolder, list[Callback]]:
    from tfrl.export import writing as export

    env = _named_env(layers, given)
    log_dir = next((layer["log_dir"] for layer in reversed(layers) if "log_dir" in layer), None)
    log_dir = config.options["log_dir"].check(log_dir, "log_dir")
    if given.out is None and log_dir is None and env is None:
        raise ConfigError("--resume needs --out, the folder of the run to go on with.")
    folder = _folder(log_dir, given, str(env))
    if not (folder.checkpoint / checkpoint.MANIFEST).exists():
        raise CheckpointError(f"There is no checkpoint to resume in {folder.out}. To start a run, leave out --resume.")
    manifest = checkpoint.read_manifest(folder.checkpoint)
    saved = (manifest.get("algorithm", {}).get("name", "a policy alone"), manifest["config"].get("env"))
    if saved[0] != algorithm_class.__name__ or (None not in (env, saved[1]) and env != saved[1]):
        raise CheckpointError(
            f"{folder.out} holds {saved[0]} on {saved[1] or 'an environment object'}, so it cannot go on as "
            f"{algorithm_class.__name__} on {env or saved[1]}."
        )
    before = config.with_saved_fields(manifest["config"]).to_dict()
    for layer in layers:
        fields.apply(config, layer)
    _log_in(folder, config)
    changes = {name: value for name, value in config.to_dict().items() if value != before[name] and name != "env"}
    export.check_replaceable(folder.saved_model)
    callbacks = _callbacks(given, folder)
    folder.end_last_line()
    policy_class = config.policy_class if given.policy_class else None
    algorithm = tfrl.load(folder.checkpoint, env, policy_class=policy_class, **changes)
    steps, total = algorithm.env_steps, algorithm.config.total_steps
    print(f"Resuming {saved[0]} on {env or saved[1]} at step {steps:,}, with the checkpoint's settings.", flush=True)
    if steps >= total:
        print(f"It has done its {total:,} steps already. To train further, raise --total-steps.")
    return algorithm, folder, callbacks


def _named_env(layers: list[dict[str, Any]], given: argparse.Namespace) -> str | None:
    env = given.env_id or given.env or layers[0].get("env")
    if not isinstance(env, str | None):
        raise ConfigError(f"env must be a Gymnasium id, not {env!r}.")
    arguments.allow_local_module(env)
    return env


def _folder(log_dir: str | None, given: argparse.Namespace, env: str) -> RunFolder:
    logs = None if log_dir is None else Path(log_dir).expanduser()
    name = re.sub(r"[^\w.]+", "-", f"{re.sub('[-_]', '', given.algorithm.lower())}-{env}")
    out = given.out or logs or Path("runs", name)
    return RunFolder(out, logs or out)


def _log_in(folder: RunFolder, config: Config) -> None:
    config.log_dir = str(folder.logs)
    if config.checkpoint_every is not None and folder.logs.resolve() != folder.out.resolve():
        raise ConfigError("checkpoint_every saves in log_dir, where --resume would not look. Leave log_dir out.")


def _callbacks(given: argparse.Namespace, folder: RunFolder) -> list[Callback]:
    callbacks: list[Callback] = []
    if given.eval_every is not None:
        best_path = folder.best if given.keep_best else None
        callbacks += [Evaluate(given.eval_every, given.eval_episodes, best_path=best_path), _ShowEvaluations()]
    if given.stop_at_return is not None or given.patience is not None:
        callbacks.append(EarlyStopping(given.stop_at_return, patience=given.patience))
    return callbacks


class _ShowEvaluations(Callback):
    def on_train_result(self, algorithm: "Algorithm", result: dict[str, Any]) -> None:
        latest = result.get("evaluation", {})
        if latest.get("env_steps") == algorithm.env_steps:
            mean, best = latest["episode_return_mean"], latest["best_return_mean"]
            print(f"Evaluation at step {algorithm.env_steps:,}: {mean:.1f} (best {best:.1f})", file=sys.stderr)


def _train(algorithm: "Algorithm", folder: RunFolder, callbacks: list[Callback], interruption: Interruption) -> None:
    def save() -> None:
        algorithm.save(folder.checkpoint)
        print(f"Checkpoint at step {algorithm.env_steps:,}: {folder.checkpoint}", flush=True)

    first = algorithm.iteration
    try:
        interruption.learn(algorithm, callbacks)
    except (DataError, NonFiniteError):
        # Neither reaches the weights, so the training before it need not be lost.
        if algorithm.iteration > first:
            save()
        raise
    save()
    if interruption.signal is None and algorithm.env_steps < algorithm.config.total_steps:
        print("Stopped early: the return reached --stop-at-return, or ran out of --patience.")
    if any(isinstance(each, Evaluate) for each in callbacks) and folder.best.exists():
        print(f"Best checkpoint: {folder.best}")


def _close_whatever_is_left(algorithm: "Algorithm") -> None:
    """Environments that were cut off in a step, or whose processes have ended, complain when they are closed."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        algorithm.close()

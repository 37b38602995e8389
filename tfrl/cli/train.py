"""`tfrl train`: from flags to a run folder."""

import argparse
import contextlib
import re
import signal
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tfrl
from tfrl import migrations, registry
from tfrl.callbacks import Callback, EarlyStopping, Evaluate
from tfrl.cli import arguments, fields, keeping, quiet, seeds, startup
from tfrl.cli.arguments import Parser, number
from tfrl.cli.interruption import Interruption
from tfrl.cli.keeping import Keeper, say
from tfrl.cli.run_folder import RunFolder
from tfrl.config import Config, Option, files
from tfrl.errors import CheckpointError, ConfigError, suggest
from tfrl.metrics import readable
from tfrl.storage import checkpoint
from tfrl.storage.paths import locate
from tfrl.training import presets

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

SUMMARY = "Train an algorithm; leave a checkpoint, a SavedModel and logs."

# "apex-dqn": "ApexDQN"
_ALGORITHMS = {
    name.lower().replace("apex", "apex-"): name for name in (*registry.ALGORITHMS, *registry.OFFLINE_ALGORITHMS)
}
_NOT_REMEMBERED = (
    *("policy_class", "checkpoint_minutes"),
    *("eval_every", "eval_episodes", "eval_max_episode_steps", "keep_best", "stop_at_return", "patience"),
)


def _parser() -> Parser:
    parser = Parser(
        "tfrl train",
        f"{SUMMARY}\nSettings come from the preset, then the config file, then the flags; the later one wins.",
        usage="%(prog)s ALGO ENV [--out DIR] [flags]",
        examples=[
            "tfrl train ppo CartPole-v1 --out runs/cartpole",
            "tfrl train ppo Acrobot-v1 --out runs/acrobot --lr 1e-3 --model.fcnet-hiddens 128 128",
            "tfrl train ppo CartPole-v1 --out runs/cartpole --resume --total-steps 200_000",
            "tfrl train iql --data logs.h5 --out runs/iql",
        ],
    )
    parser.add_argument("algorithm", metavar="ALGO", nargs="?", help=f"One of {', '.join(_ALGORITHMS)}.")
    parser.add_argument(
        "env_id",
        metavar="ENV",
        nargs="?",
        help="A Gymnasium id, MODULE:ID, which imports MODULE first, or MODULE:CALLABLE. Optional with data.",
    )
    flag = parser.flag
    flag("-o", "--out", type=arguments.path, metavar="DIR", help="The run's folder. (default: runs/ALGO-ENV)")
    flag("--env", metavar="ENV", help="Another way to give ENV.")
    flag("--config", type=arguments.path, metavar="FILE", help="A YAML file of config fields.")
    flag("--preset", metavar="NAME", help="Start from this task's preset. (default: that of ENV, if it has one)")
    flag("--no-preset", action="store_true", help="Start from the algorithm's defaults.")
    flag("--policy-class", metavar="MODULE:NAME", help=arguments.POLICY_CLASS_HELP)
    flag("--seeds", type=number(int, 0), nargs="+", metavar="N", help="Train these side by side, each in DIR/seed-N.")
    flag("--resume", action="store_true", help="Go on from DIR/checkpoint, with its settings, up to total_steps.")
    flag("--overwrite", action="store_true", help="Replace an earlier run in DIR.")
    flag(
        "--checkpoint-minutes",
        type=number(float, 0),
        default=keeping.MINUTES,
        metavar="X",
        help=f"Save DIR/checkpoint this often. 0: only when the run ends. (default: {keeping.MINUTES:g})",
    )
    flag("--eval-every", type=number(int, 1), metavar="STEPS", help="Evaluate this often while training.")
    flag(
        "--eval-episodes",
        type=number(int, 0),
        default=10,
        metavar="N",
        help="Episodes in each evaluation, and in the final one. 0: do not evaluate. (default: 10)",
    )
    flag("--eval-max-episode-steps", type=number(int, 1), metavar="N", help=arguments.LIMIT_HELP)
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
        startup.load_tensorflow()
        algorithm_class = getattr(tfrl, name)
        policy_class = arguments.policy_class(_early_value("--policy-class", words))
        config = algorithm_class.get_default_config()
        config.training(policy_class=policy_class or algorithm_class.policy_class)
        _show_help_if_asked(parser, words, config.options, f"config fields of {name}", defaults=True)
        flags, rest = fields.take(words, config.options, parser.flags)
        given = parser.read(rest)
        _check_flags(parser, given, name)
        layers = [fields.nested(files.read(given.config)) if given.config else {}, flags]
        if given.seeds:
            return _train_seeds(parser, words, layers, given)
        with Interruption() as interruption:
            start = _resumed if given.resume else _started
            algorithm, folder, callbacks = start(algorithm_class, config, layers, given)
            keeper = Keeper(algorithm, folder, given.checkpoint_minutes, _resuming_command(algorithm, folder, given))
            try:
                _train(algorithm, folder, callbacks, interruption, keeper)
            except BaseException:
                keeper.say_how_to_resume()
                _close_whatever_is_left(algorithm)
                raise
            if interruption.signal is not None:
                name = signal.Signals(interruption.signal).name
                say(f"Stopped by {name}. To write this checkpoint's SavedModel: tfrl export {folder.out}")
                keeper.say_how_to_resume()
                _close_whatever_is_left(algorithm)
                return 128 + interruption.signal
        with algorithm:
            algorithm.export(folder.saved_model)
            say(f"SavedModel: {folder.saved_model}")
            if given.eval_episodes and algorithm.config.env is not None:
                played = algorithm.evaluate(given.eval_episodes, max_episode_steps=given.eval_max_episode_steps)
                say(f"Final evaluation: {played}")
    return 0


def _train_seeds(parser: Parser, words: list[str], layers: list[dict[str, Any]], given: argparse.Namespace) -> int:
    if "seed" in layers[-1]:
        parser.error("give --seed or --seeds, not both.")
    if len(set(given.seeds)) < len(given.seeds):
        parser.error("--seeds has a seed twice.")
    if sum(word.partition("=")[0] == "--seeds" for word in words) > 1:
        parser.error("give --seeds once, with all the seeds.")
    log_dir = next((str(layer["log_dir"]) for layer in reversed(layers) if layer.get("log_dir")), None)
    task = _named_env(layers, given) or given.preset or locate(str(_named_data(layers))).name
    folder = _folder(log_dir, given, task)
    return seeds.SideBySide(seeds.without_flag(words, len(given.seeds)), folder.out, folder.logs).run(given.seeds)


def _resuming_command(algorithm: "Algorithm", folder: RunFolder, given: argparse.Namespace) -> list[str]:
    """With all that a checkpoint does not remember, but for the run's folder."""
    words = ["tfrl", "train", given.algorithm, *filter(None, [algorithm.config.env])]
    parser = _parser()
    flags = {name: value for name in _NOT_REMEMBERED if (value := getattr(given, name)) != parser.get_default(name)}
    flags |= {
        "log_dir": None if folder.logs == folder.out else folder.logs,
        "ray_address": algorithm.config.ray_address,
    }
    for name, value in flags.items():
        if value is not None:
            words += [arguments.dashed(f"--{name}")] + [str(value)] * (value is not True)
    return words


def _algorithm_named(word: str) -> str | None:
    plain = re.sub("[-_+]", "", word.lower())
    return next((name for name in _ALGORITHMS.values() if name.lower() == plain), None)


def _find_algorithm(words: list[str]) -> str | None:
    """ALGO decides which flags there are, so it is picked out before they are read."""
    for before, word in zip(["", *words], words, strict=False):
        is_value = before in ("-o", "--out", "--config", "--log-dir", "--data") or word.startswith("-")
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
    env = _named_env(layers, given)
    is_offline = issubclass(algorithm_class, tfrl.OfflineAlgorithm)
    if is_offline and _named_data(layers) is None:
        raise ConfigError(f"Name the data, as in: tfrl train {given.algorithm} --data PATH")
    if env is None and given.preset is None and not is_offline:
        raise ConfigError(f"Name an environment, as in: tfrl train {given.algorithm} CartPole-v1")
    preset_name = None if given.no_preset else given.preset or env
    preset = None
    if preset_name is not None:
        preset = (presets.get_preset if given.preset else presets.find_preset)(algorithm_class, preset_name)
    if preset is not None and (env is None or not given.preset):
        env = preset["env"]
    for layer in (preset or {}, *layers, {"env": env}):
        fields.apply(config, layer)
    task = str(env or _named_data(layers))
    folder = _folder(config.log_dir, given, env or locate(task).name)
    _log_in(folder, config)
    earlier = folder.earlier_run()
    if earlier and not given.overwrite:
        raise CheckpointError(
            f"{next(iter(earlier)).parent} already holds a run. Go on with it with --resume, replace it with "
            "--overwrite, or choose another --out."
        )
    callbacks = _callbacks(given, folder, is_offline, env)
    algorithm = algorithm_class(config=config)
    for part, remove in earlier.items():  # Only now, so that a mistyped command costs no earlier run.
        remove(part)
    source = f"the preset {preset_name}" if preset is not None else "its default settings"
    if preset is None and not given.no_preset:
        source += " (it has no preset for this task)"
    say(f"Training {algorithm_class.__name__} on {task} from {source}, with seed {algorithm.config.seed}.")
    if is_offline:
        say(str(algorithm.data))
    return algorithm, folder, callbacks


def _resumed(
    algorithm_class: Any, config: Config, layers: list[dict[str, Any]], given: argparse.Namespace
) -> tuple["Algorithm", RunFolder, list[Callback]]:
    from tfrl.resuming import same_setting

    env = _named_env(layers, given)
    log_dir = next((layer["log_dir"] for layer in reversed(layers) if "log_dir" in layer), None)
    log_dir = config.options["log_dir"].check(log_dir, "log_dir")
    data = _named_data(layers)
    if given.out is None and log_dir is None and env is None and data is None:
        raise ConfigError("--resume needs --out, the folder of the run to go on with.")
    folder = _folder(log_dir, given, env or locate(str(data)).name)
    if not (folder.checkpoint / checkpoint.MANIFEST).exists():
        raise CheckpointError(f"There is no checkpoint to resume in {folder.out}. To start a run, leave out --resume.")
    manifest = migrations.migrated(checkpoint.read_manifest(folder.checkpoint))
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
    changes = {name: value for name, value in config.to_dict().items() if not same_setting(value, before[name])}
    changes.pop("env", None)
    callbacks = _callbacks(given, folder, issubclass(algorithm_class, tfrl.OfflineAlgorithm), env or saved[1])
    policy_class = config.policy_class if given.policy_class else None
    algorithm = tfrl.load(folder.checkpoint, env, policy_class=policy_class, **changes)
    steps, total = algorithm.env_steps, algorithm.config.total_steps
    task = env or saved[1] or algorithm.config.get("data")
    say(f"Resuming {saved[0]} on {task} at step {steps:,}, with the checkpoint's settings.")
    if steps >= total:
        say(f"It has done its {total:,} steps already. To train further, raise --total-steps.")
    return algorithm, folder, callbacks


def _named_env(layers: list[dict[str, Any]], given: argparse.Namespace) -> str | None:
    env = given.env_id or given.env or layers[0].get("env")
    if not isinstance(env, str | None):
        raise ConfigError(f"env must be a Gymnasium id, not {env!r}.")
    arguments.allow_local_module(env)
    return env


def _named_data(layers: list[dict[str, Any]]) -> object:
    return next((layer["data"] for layer in reversed(layers) if "data" in layer), None)


def _folder(log_dir: str | None, given: argparse.Namespace, env: str) -> RunFolder:
    logs = None if log_dir is None else locate(log_dir)
    name = re.sub(r"[^\w.]+", "-", f"{re.sub('[-_]', '', given.algorithm.lower())}-{env}")
    out = given.out or logs or Path("runs", name)
    return RunFolder(out, logs or out)


def _log_in(folder: RunFolder, config: Config) -> None:
    config.log_dir = str(folder.logs)
    if config.checkpoint_every is not None and folder.logs.resolve() != folder.out.resolve():
        raise ConfigError("checkpoint_every saves in log_dir, where --resume would not look. Leave log_dir out.")


def _callbacks(given: argparse.Namespace, folder: RunFolder, is_offline: bool, env: str | None) -> list[Callback]:
    if is_offline:
        for name in ("eval_every", "eval_episodes", "eval_max_episode_steps") if env is None else ():
            if getattr(given, name) not in (0, _parser().get_default(name)):
                raise ConfigError(f"{arguments.dashed(f'--{name}')} needs an environment to evaluate in. Name ENV.")
        if given.eval_every is None and (given.stop_at_return is not None or given.patience is not None):
            raise ConfigError(
                "Learning from data plays no episodes: --stop-at-return and --patience need --eval-every."
            )
    callbacks: list[Callback] = []
    if given.eval_every is not None:
        best_path = folder.best if given.keep_best else None
        longest = given.eval_max_episode_steps
        evaluate = Evaluate(given.eval_every, given.eval_episodes, best_path=best_path, max_episode_steps=longest)
        callbacks += [evaluate, _ShowEvaluations()]
    if given.stop_at_return is not None or given.patience is not None:
        callbacks.append(EarlyStopping(given.stop_at_return, patience=given.patience))
    return callbacks


class _ShowEvaluations(Callback):
    def on_train_result(self, algorithm: "Algorithm", result: dict[str, Any]) -> None:
        latest = result.get("evaluation", {})
        if latest.get("env_steps") == algorithm.env_steps:
            mean, best = readable(latest["episode_return_mean"]), readable(latest["best_return_mean"])
            say(f"Evaluation at step {algorithm.env_steps:,}: {mean} (best {best})", is_result=False)


def _train(
    algorithm: "Algorithm", folder: RunFolder, callbacks: list[Callback], interruption: Interruption, keeper: Keeper
) -> None:
    try:
        interruption.learn(algorithm, [*callbacks, keeper])
    except BaseException:
        keeper.save_after_failure()
        raise
    keeper.save()
    if interruption.signal is None and algorithm.env_steps < algorithm.config.total_steps:
        say("Stopped early: the return reached --stop-at-return, or ran out of --patience.")
    if any(isinstance(each, Evaluate) for each in callbacks) and folder.best.exists():
        say(f"Best checkpoint: {folder.best}")


def _close_whatever_is_left(algorithm: "Algorithm") -> None:
    """Environments that were cut off in a step, or whose processes have ended, complain when they are closed."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        algorithm.close()

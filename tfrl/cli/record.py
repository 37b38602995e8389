"""`tfrl record`: plays a saved policy, or chance, and saves what happened as a data set."""

import tfrl
from tfrl.cli import arguments, quiet
from tfrl.cli.arguments import Parser, number
from tfrl.errors import CheckpointError
from tfrl.storage import checkpoint

SUMMARY = "Play a checkpoint, or random actions, and save the steps as a data set."


def run(words: list[str]) -> int:
    parser = Parser(
        "tfrl record",
        SUMMARY,
        examples=[
            "tfrl record runs/pendulum --steps 100_000 --out data/pendulum",
            "tfrl record --random --env Pendulum-v1 --out data/random",
        ],
    )
    parser.add_argument("path", type=arguments.path, metavar="PATH", nargs="?", help="A run's folder, or a checkpoint.")
    flag = parser.flag
    flag("-o", "--out", type=arguments.path, metavar="DIR", required=True, help="The data set's folder.")
    flag("--steps", type=number(int, 1), default=10_000, metavar="N", help="How many to record. (default: 10,000)")
    flag("--env", metavar="ENV", help="A Gymnasium id that the policy can play. (default: the run's)")
    flag("--seed", type=number(int, 0), metavar="N", help="Seeds the episodes and the exploration.")
    flag("--greedy", action="store_true", help="Do not explore.")
    flag("--random", action="store_true", help="Take uniform actions, in place of PATH. Needs --env.")
    flag("--overwrite", action="store_true", help="Replace an earlier data set in DIR.")
    flag("--policy-class", metavar="MODULE:NAME", help=arguments.POLICY_CLASS_HELP)
    given = parser.read(words)
    if given.random == (given.path is not None):
        parser.error("give either PATH or --random.")
    if given.random and (given.env is None or given.greedy or given.policy_class):
        parser.error("--random needs --env, and has no use for --greedy or --policy-class.")
    # All that can be refused is, before the steps are played.
    checkpoint.check_replaceable(given.out, checkpoint.DATA_SET)
    if (given.out / checkpoint.MANIFEST).exists() and not given.overwrite:
        raise CheckpointError(f"{given.out} already holds a data set. Replace it with --overwrite, or save elsewhere.")
    path = None if given.random else arguments.checkpoint_in(given.path)
    saved_env = None if path is None else checkpoint.read_manifest(path)["config"].get("env")
    if given.env is None and saved_env is None:
        raise CheckpointError(f"{path} names no Gymnasium id to play. Give one with --env.")
    arguments.allow_local_module(given.env)
    with quiet.tensorflow():
        from tfrl.loading import check_saved_env

        policy = None
        if path is not None:
            policy = tfrl.load_policy(path, policy_class=arguments.policy_class(given.policy_class))
            if given.env is None:
                check_saved_env(str(saved_env), path)
        env = given.env or saved_env
        data = tfrl.Dataset.record(policy, env, given.steps, explore=not given.greedy, seed=given.seed)
        data.save(given.out)
        print(f"{data}\nSaved: {given.out}")
    return 0

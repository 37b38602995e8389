"""`tfrl export`: a checkpoint's policy as a SavedModel, or as an ONNX or LiteRT file."""

from tfrl.cli import arguments, quiet
from tfrl.cli.arguments import Parser
from tfrl.storage import checkpoint
from tfrl.storage.paths import AnyPath

SUMMARY = "Write a checkpoint's policy for serving: SavedModel, ONNX or LiteRT."

_DEFAULT_NAMES = {"saved_model": "saved_model", "onnx": "model.onnx", "litert": "model.tflite"}


def run(words: list[str]) -> int:
    parser = Parser(
        "tfrl export",
        f"{SUMMARY}\nThe result is run in its own runtime and compared with the policy before it is written.",
        examples=["tfrl export runs/cartpole models/cartpole/1", "tfrl export runs/cartpole --format onnx"],
    )
    parser.add_argument("path", type=arguments.path, metavar="PATH", help="A run's folder, or a checkpoint.")
    parser.add_argument(
        "target",
        type=arguments.path,
        nargs="?",
        metavar="OUT",
        help="Where to write. (default: saved_model, model.onnx or model.tflite, beside the checkpoint)",
    )
    parser.flag("-o", "--out", type=arguments.path, metavar="OUT", help="Another way to give OUT.")
    parser.flag(
        "--format",
        type=lambda text: text.lower().replace("-", "_"),
        choices=list(_DEFAULT_NAMES),
        help="(default: onnx for a name in .onnx, litert for one in .tflite, and otherwise saved_model)",
    )
    parser.flag("--policy-class", metavar="MODULE:NAME", help=arguments.POLICY_CLASS_HELP)
    parser.flag("--policy-id", metavar="ID", help="One of several policies. (default: each, in OUT/ID)")
    given = parser.read(words)
    if given.target and given.out and given.target != given.out:
        parser.error("OUT is given twice.")
    path, out = arguments.checkpoint_in(given.path), given.target or given.out
    ids = arguments.policy_ids(checkpoint.read_manifest(path))  # A wrong path need not wait for TensorFlow.
    are_several = len(ids) > 1 and given.policy_id is None
    if out is None:
        name = _DEFAULT_NAMES[given.format or "saved_model"]
        out = _beside(path, name if len(ids) == 1 or name == "saved_model" else given.format)
        if len(ids) > 1 and not are_several:
            out /= given.policy_id + "".join(name.partition(".")[1:])
    with quiet.tensorflow():
        from tfrl.export.writing import destination, write_each

        policies = arguments.load_policies(path, ids if are_several else [given.policy_id], given.policy_class)
        if are_several:
            write_each({name: each.export_model for name, each in policies.items()}, out, format=given.format)
            print(f"Wrote {', '.join(ids)} in {out}, and checked each against its policy.")
            return 0
        policies[given.policy_id].export_model(out, format=given.format)
    print(f"Wrote {destination(out, given.format)[0]}, and checked it against the policy.")
    return 0


def _beside(path: AnyPath, name: str) -> AnyPath:
    """Only a run's own checkpoint takes the plain name, so that exporting `best` does not replace its export."""
    path = path.resolve() if path.name in ("", "..") else path
    return path.parent / (name if path.name == "checkpoint" else f"{path.name}_{name}")

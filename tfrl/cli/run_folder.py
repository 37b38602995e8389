"""The layout of the folder that `tfrl train` writes, and which files in it are an earlier run's."""

from collections.abc import Callable

from tfrl.errors import CheckpointError
from tfrl.storage import checkpoint
from tfrl.storage.paths import AnyPath, read_bytes

METRICS = "metrics.jsonl"
_EVENTS = "events.out.tfevents."
_IN_EVERY_RESULT = b"num_env_steps_sampled_lifetime"


class RunFolder:
    """The paths of a run. It refuses folders in which a run could not be saved.

    Args:
        out: The folder for checkpoints and the SavedModel.
        logs: The folder for logs, which is `out` unless the config names another `log_dir`.
    """

    def __init__(self, out: AnyPath, logs: AnyPath) -> None:
        from tfrl.export import saved_model  # It imports TensorFlow.

        self.out, self.logs = out, logs
        self.checkpoint, self.best, self.saved_model = out / "checkpoint", out / "best", out / "saved_model"
        for folder in (out, logs):
            if folder.exists() and not folder.is_dir():
                raise CheckpointError(f"{folder} is a file. A run needs a folder.")
        if (out / checkpoint.MANIFEST).exists() or (out / saved_model.GRAPH).exists():
            raise CheckpointError(f"{out} is part of a run. Give the run's own folder, such as {out.parent}.")
        checkpoint.check_replaceable(self.checkpoint)
        # Several policies have a folder each.
        inner = self.saved_model.iterdir() if self.saved_model.is_dir() else ()
        self._exports = [each for each in inner if saved_model.holds_export(each)]
        if not (self._exports and _holds_several(self.checkpoint)):
            saved_model.check_replaceable(self.saved_model)

    def earlier_run(self) -> dict[AnyPath, Callable[[AnyPath], None]]:
        """The parts of an earlier run, each with what removes it. One that failed before it began has none."""
        from tfrl.export import saved_model

        found: dict[AnyPath, Callable[[AnyPath], None]] = {}
        for folder in (self.checkpoint, self.best):
            if (folder / checkpoint.MANIFEST).exists():
                checkpoint.check_replaceable(folder)
                found[folder] = checkpoint.remove
        if saved_model.holds_export(self.saved_model):
            found[self.saved_model] = saved_model.remove
        found |= dict.fromkeys(self._exports, saved_model.remove)
        metrics = self.logs / METRICS
        if metrics.is_file() and metrics.stat().st_size:
            if not _is_own_log(metrics):
                raise CheckpointError(f"{metrics} is not a log of tfrl's, so it is left alone. Choose another --out.")
            events = [file for file in self.logs.iterdir() if file.name.startswith(_EVENTS) and _is_own_log(file)]
            found |= dict.fromkeys([metrics, *events], lambda file: file.unlink())
        return found


def _holds_several(folder: AnyPath) -> bool:
    return (folder / checkpoint.MANIFEST).is_file() and "policies" in checkpoint.read_manifest(folder)


def _is_own_log(file: AnyPath) -> bool:
    """Whether tfrl wrote a log. Keras, for one, writes event files too."""
    return file.is_file() and _IN_EVERY_RESULT in read_bytes(file, 2**20)

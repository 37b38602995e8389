"""What `tfrl train` leaves in its folder, and what stands in the way of a new run."""

import shutil
from pathlib import Path

from tfrl.errors import CheckpointError
from tfrl.storage import checkpoint

METRICS = "metrics.jsonl"


class RunFolder:
    """The paths of a run. Its logs are in `out` too, unless the config names another `log_dir`."""

    def __init__(self, out: Path, logs: Path) -> None:
        self.out, self.logs = out, logs
        self.checkpoint, self.best, self.saved_model = out / "checkpoint", out / "best", out / "saved_model"
        for folder in (out, logs):
            if folder.exists() and not folder.is_dir():
                raise CheckpointError(f"{folder} is a file. A run needs a folder.")
        if (out / checkpoint.MANIFEST).exists() or (out / "saved_model.pb").exists():
            raise CheckpointError(f"{out} is part of a run. Give the run's own folder, such as {out.parent}.")
        checkpoint.check_replaceable(self.checkpoint)

    def earlier_run(self) -> list[Path]:
        """The files and folders of an earlier run. One that failed before it began does not count."""
        marks = {self.checkpoint: checkpoint.MANIFEST, self.best: checkpoint.MANIFEST}
        marks[self.saved_model] = "saved_model.pb"
        found = [folder for folder, mark in marks.items() if (folder / mark).exists()]
        metrics = self.logs / METRICS
        if metrics.is_file() and metrics.stat().st_size:
            found += [metrics, *self.logs.glob("events.out.tfevents.*")]
        return found

    def remove(self, earlier: list[Path]) -> None:
        for path in earlier:
            if path.name == METRICS:
                path.write_bytes(b"")  # The new run has it open, for appending.
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def end_last_line(self) -> None:
        """A run that was killed may have left half a line, which would spoil the next one too."""
        metrics = self.logs / METRICS
        if metrics.is_file() and metrics.stat().st_size:
            with metrics.open("rb+") as file:
                file.seek(-1, 2)
                if file.read(1) != b"\n":
                    file.write(b"\n")

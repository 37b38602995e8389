"""Prints the mean return of each task's baselines."""

from real_units import TASKS, baselines


def main() -> None:
    """Prints a table with a row for each task and a column for each baseline."""
    rows = {name: baselines(task) for name, task in TASKS.items()}
    print(f"{'task':10}", *(f"{column:>16}" for column in next(iter(rows.values()))))
    for name, scores in rows.items():
        print(f"{name:10}", *(f"{value:>16,.6g}" for value in scores.values()))


if __name__ == "__main__":
    main()

"""Tasks in real units whose optima are known. They need NumPy, SciPy and Gymnasium only.

From within benchmarks/, `python -m real_units` prints the scores to compare with, and
`tfrl train sac real_units.inventory:make` trains on one task.
"""

from real_units import heating, inventory, seats
from real_units.task import Controller, Solution, Task, baselines, returns, score
from real_units.units import InOtherUnits, OtherUnits

TASKS: dict[str, Task] = {"inventory": inventory.TASK, "heating": heating.TASK, "seats": seats.TASK}

__all__ = ["TASKS", "Controller", "InOtherUnits", "OtherUnits", "Solution", "Task", "baselines", "returns", "score"]

"""Rewrites the tables of speed in docs/results.md, and their chart, from results/speed.json."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import speed_results
from time_to_return import LIBRARIES

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX", "rejax": "Rejax"}
COLOURS = {"sb3": "#ff6f00", "sbx": "#5c85ad", "rejax": "#999999"}
LABELS = {
    "ppo-one-env": "PPO, CartPole, 1 x 2048, 64, 10",
    "ppo-4-epochs": "PPO, CartPole, 8 x 128, 256, 4",
    "ppo-20-epochs": "PPO, CartPole, 8 x 32, 256, 20",
    "ppo-lstm": "PPO with an LSTM, CartPole, 8 x 32, 256, 20",
    "ppo-breakout": "PPO, Breakout, 8 x 128, 256, 4",
    "dqn": "DQN, CartPole",
    "sac-small": "SAC, Pendulum, 64x64",
    "sac": "SAC, Pendulum, 256x256",
    "td3": "TD3, Pendulum, 400x300",
    "ppo-tensor": "PPO, tensor CartPole, 8 x 128, 256, 4",
    "ppo-tensor-wide": "PPO, tensor CartPole, 64 x 128, 2048, 4",
    "dqn-tensor": "DQN, tensor CartPole, 64x64",
    "sac-tensor": "SAC, tensor Pendulum, 64x64",
}
Results = dict[str, dict[str, Any]]


def _table(header: str, rows: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        return value if isinstance(value, str) else "-" if value is None else f"{value:,.0f}"

    lines = [f"| {header} |", "|---" + "|--:" * header.count("|") + "|"]
    return "\n".join(lines + [f"| {' | '.join(map(cell, row))} |" for row in rows])


def _in_order(results: Results) -> list[tuple[str, str, dict[str, Any]]]:
    """(workload's label, the rest of the key, row)."""
    rows = [(*key.partition("/")[::2], row) for key, row in results.items()]
    return [(label, rest, row) for name, label in LABELS.items() for own, rest, row in rows if own == name]


def peers(results: Results) -> str:
    rows = []
    for label, peer, row in _in_order(results):
        ratio = f"**{row['ratio']:.2f}** ({row['min']:.2f} to {row['max']:.2f})"
        memory = f"{row['peak_mb']:,.0f} / {row['peer_peak_mb']:,.0f}"
        rows.append([label, PEERS[peer], ratio, f"{row['on_one_thread']:.2f}", row["steps_per_s"], memory])
    return _table("Workload | Peer | Ratio (range) | On one thread | Steps/s | Peak MB, and the peer's", rows)


def normalizers(results: Results) -> str:
    names = [name.removesuffix("-default").upper() for name in results]
    shares = ", ".join(f"{name} {row['ratio']:.2f}" for name, row in zip(names, results.values(), strict=True))
    return f"With the default normalisers, the speed is this share of that without (`--normalizers`): {shares}."


def to_return(results: Results) -> str:
    def seconds(row: dict[str, Any]) -> str:
        median = f"over {row['limit']:.0f}" if row["seconds"] is None else f"{row['seconds']:.1f}"
        return median + (f" ({missed})" if (missed := len(row["runs"]) - row["reached"]) else "")

    rows = [
        [row["env"], row["algorithm"], row["goal"], *(seconds(results[f"{row['env']}/{name}"]) for name in LIBRARIES)]
        for key, row in results.items()
        if key.endswith("/tfrl")
    ]
    return _table("Task | Algorithm | Return | tfrl | Stable-Baselines3 | SBX", rows)


def chart(results: Results) -> None:
    rows = _in_order(results)[::-1]
    figure, axis = plt.subplots(figsize=(9, 4.4), layout="constrained")
    names = [f"{label}, against {PEERS[peer]}" for label, peer, _ in rows]
    colours = [COLOURS[peer] for _, peer, _ in rows]
    axis.bar_label(axis.barh(names, [row["ratio"] for *_, row in rows], color=colours), fmt="%.1fx", padding=3)
    axis.axvline(1, color="black", linewidth=0.8, alpha=0.4)
    axis.set_xlabel("steps per second, as a multiple of the peer's", loc="right")
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "img" / "speed.png", dpi=90)


def main() -> None:
    results, page = json.loads(speed_results.PATH.read_text()), DOCS / "results.md"
    for table in (to_return, peers, normalizers):
        before, _, after = page.read_text().split(marker := f"<!-- {table.__name__} -->")
        page.write_text("\n".join([before + marker, table(results[table.__name__]), marker + after]))
    chart(results["peers"])


if __name__ == "__main__":
    main()

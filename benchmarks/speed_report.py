"""Rewrites the tables of docs/performance.md, and its chart, from results/speed.json."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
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
        both = [f"{row[name]:,.0f} / {row[f'peer_{name}']:,.0f}" for name in ("steps_per_s", "startup_s", "peak_mb")]
        rows.append([label, PEERS[peer], ratio, str(len(row["runs"]["tfrl"])), *both])
    return _table("Workload | Peer | Ratio (range) | Rounds | Steps/s | Start-up, s | Peak MB", rows)


def modes(results: Results) -> str:
    def share(row: dict[str, Any], mode: str) -> str:
        speed = row[f"{mode}_steps_per_s"]
        return speed if isinstance(speed, str) else f"{speed / row['auto_steps_per_s']:.2f}"

    rows = [[label, share(row, "xla"), share(row, "graph")] for label, _, row in _in_order(results)]
    return _table('Speed / that of `"auto"` | `"xla"` | `"graph"`', rows)


def scale(results: Results) -> str:
    usual = {label: row for label, size, row in _in_order(results) if size == "1x"}
    rows = [
        [label, size, *(f"{row[name] / usual[label][name]:.2f}" for name in ("steps_per_s", "startup_s", "peak_mb"))]
        for label, size, row in _in_order(results)
        if size != "1x"
    ]
    return _table("Figure / that at the usual size | Size | Steps/s | Start-up | Peak memory", rows)


def solve(results: Results) -> str:
    names = {"tfrl": "tfrl on CartPole-v1", "tfrl-tensor": "tfrl on tfrl/CartPole-v1", **PEERS}
    rows = [
        [names[key.partition("/")[2]], f"{row['seeds_solved']} of {row['seeds']}", row["seconds"], row["steps"]]
        for key, row in results.items()
    ]
    return _table("Trained by | Seeds solved | Seconds | Steps", rows)


def chart(results: Results) -> None:
    rows = _in_order(results)[::-1]
    figure, axis = plt.subplots(figsize=(9, 3.9), layout="constrained")
    names = [f"{label}, against {PEERS[peer]}" for label, peer, _ in rows]
    colours = [COLOURS[peer] for _, peer, _ in rows]
    axis.bar_label(axis.barh(names, [row["ratio"] for *_, row in rows], color=colours), fmt="%.1fx", padding=3)
    axis.axvline(1, color="black", linewidth=0.8, alpha=0.4)
    axis.set_xlabel("steps per second, as a multiple of the peer's", loc="right")
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "img" / "speed.png", dpi=90)


def main() -> None:
    results, page = json.loads((HERE / "results" / "speed.json").read_text()), DOCS / "performance.md"
    for table in (peers, modes, scale, solve):
        if table.__name__ in results:
            before, _, after = page.read_text().split(marker := f"<!-- {table.__name__} -->")
            page.write_text("\n".join([before + marker, table(results[table.__name__]), marker + after]))
    chart(results["peers"])


if __name__ == "__main__":
    main()

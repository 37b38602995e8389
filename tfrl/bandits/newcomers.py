"""Where an arm starts that is added to trained ones: at what they have in common, by empirical Bayes."""

import numpy as np

from tfrl.bandits.level import RewardLevel
from tfrl.bandits.ridge import BayesianRidge

# A new arm may differ from the average by twice as much as the others do, which puts their best within its reach.
_WIDER = 2.0
_MOST_CONSULTED = 16  # Arms whose rows show what contexts look like.


def start_from_peers(ridge: BayesianRidge, level: RewardLevel, new: np.ndarray, is_peer: np.ndarray) -> float:
    """Gives the arms `new` the mean coefficients of those of their peers [K] that have rows.

    They hold those as firmly as some number of typical rows would. Returns how many real rows it takes to outweigh
    them, or 0 if there is no peer to start from.
    """
    root, theta, tallies = (each.numpy().copy() for each in (ridge.root, ridge.theta, ridge.tallies))
    peers = np.flatnonzero(is_peer & (tallies[:, 0] >= 1))
    if not len(peers):
        return 0.0
    weights, errors = tallies[peers].T
    usual, noise = np.median(weights), errors.sum() / weights.sum()
    say = np.minimum(weights, usual) / np.minimum(weights, usual).sum()  # A much-played arm is still just one arm.
    mean = say @ theta[peers]
    # The second moments of the contexts are axes^T diag(sizes^2) axes.
    consulted = peers[np.argsort(-weights, kind="stable")[:_MOST_CONSULTED]]
    factors = np.linalg.inv(root[consulted]).transpose(0, 2, 1).reshape(-1, ridge.size)
    _, sizes, axes = np.linalg.svd(np.linalg.qr(factors, "r") / np.sqrt(tallies[consulted, 0].sum()))
    # The variance between the peers' predictions, and that of one arm's after each number of rows.
    between = say @ np.square((theta[peers] - mean) @ axes.T * sizes).sum(1) / max(1 - say @ say, 1e-9)
    counts = np.geomspace(1e-3, usual / _WIDER**2 if len(peers) > 1 else 1, 200)
    doubts = noise * (sizes**2 / (ridge.penalty + counts[:, None] * sizes**2)).sum(1)
    rows = counts[max(int((doubts >= _WIDER**2 * between).sum()) - 1, 0)]
    root[new] = axes / np.sqrt(ridge.penalty + rows * sizes**2)[:, None]
    theta[new], tallies[new] = mean, [rows, rows * noise]
    for variable, value in ((ridge.root, root), (ridge.theta, theta), (ridge.tallies, tallies)):
        variable.assign(value)
    level.pull.assign(level.pull_of(ridge.root.value))
    return float(max(rows, ridge.size))

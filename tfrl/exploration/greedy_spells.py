"""`GreedySpells`: stretches of sampling without exploration, which show what the exported policy would do."""

import numpy as np
import tensorflow as tf

from tfrl.exploration.base import Draw, choose
from tfrl.graph import seeds
from tfrl.models.distributions import ActionDistribution

_LONGEST = 200  # Steps. Long enough for the states to be the greedy policy's own, and short beside a run.


class GreedySpells:
    """Each episode, and each further stretch of a long one, is greedy with the probability `share`.

    Args:
        share: A scalar variable.
        is_discrete: Whether a greedy action is recorded with a probability of 1. Otherwise it has the policy's density.
    """

    def __init__(self, share: tf.Variable, is_discrete: bool) -> None:
        self._share, self._is_discrete = share, is_discrete

    def initial_state(self) -> np.ndarray:
        """For how many more steps the present stretch lasts: positive if it is greedy, and otherwise negative."""
        return np.zeros((), np.float32)

    def advance(self, left: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """(whether this step is greedy, the next state), [B] each."""
        is_drawn = seeds.uniform(tf.shape(left), seeds.fold(seed, 101)) < self._share
        left = tf.where(tf.equal(left, 0.0), tf.where(is_drawn, float(_LONGEST), -float(_LONGEST)), left)
        return left > 0, left - tf.sign(left)

    def overruled(self, draw: Draw, dist: ActionDistribution, is_greedy: tf.Tensor) -> Draw:
        """An exploration's `draw`, with the best action where `is_greedy` [B]."""
        best, logp = dist.mode(), draw.logp
        if logp is not None:
            logp = choose(is_greedy, tf.zeros_like(logp) if self._is_discrete else dist.logp(best), logp)
        return Draw(choose(is_greedy, best, draw.actions), logp, draw.state)

"""Stand-ins for a bandit that has learned the very rows on which it is judged: each has not seen one fold of them.

Cross-fitting: Chernozhukov et al. 2018, arXiv:1608.00060.
"""

import math
import warnings

import numpy as np

from tfrl.bandits.bandit import Bandit
from tfrl.bandits.diagnostics import NUM_LEARNED_KEY
from tfrl.bandits.encoding import take_rows
from tfrl.bandits.feature_maps import NetworkFeatures
from tfrl.bandits.ridge import rows_at_once
from tfrl.bandits.table_encoding import TableCodec
from tfrl.nests import Columns

_MORE = 1.25  # A bandit that has learned this many times the log's rows knows more than a refit on the log would.


class CrossFit:
    """Makes the stand-ins for a `policy` that has learned the given `share` of the checked `rows`.

    One that knows much else has the fold's rows subtracted from its regressions. Otherwise, or if it is not known how
    much each row weighs in those, a new bandit learns the other folds: as many rows of them as the policy has learned.
    """

    def __init__(self, policy: Bandit, rows: Columns, share: float, rng: np.random.Generator) -> None:
        self._policy, self._rows, self._share, self._state = policy, rows, share, Bandit.get_state(policy)
        count, features = len(rows["rewards"]), policy.model.features
        weight, learned = policy.model.ridge.tallies.numpy()[:, 0].sum(), int(self._state[NUM_LEARNED_KEY])
        is_trained = isinstance(features, NetworkFeatures) and features.can_learn()
        self._subtracts = learned > _MORE * count and math.isclose(weight, learned, rel_tol=0.05) and not is_trained
        self.knows_less = weight > _MORE * count and not self._subtracts
        # An id that the policy lacks was not learned. Other bandits' actions have been checked.
        self._is_usable = (rows["actions"] < policy.action_space.n) | (not isinstance(policy.codec, TableCodec))
        self._is_refitted = rng.random(count) < (learned or weight) / count

    def without(self, is_held: np.ndarray) -> Bandit:
        """A bandit like the policy that has not learned the rows `is_held` [N]."""
        policy = self._policy
        # The policy has given all its warnings before.
        with warnings.catch_warnings(action="ignore"), policy.parts.device.scope():
            config = policy.config.copy().set_fields({"compile": "eager"})  # Tracing would cost more than it saves.
            other = type(policy)(policy.observation_space, policy.action_space, config)
            if self._subtracts:
                Bandit.set_state(other, self._state)
                self._subtract(other, np.flatnonzero(is_held & self._is_usable))
            else:
                self._refit(other, np.flatnonzero(~is_held & self._is_usable & self._is_refitted))
        return other

    def _refit(self, other: Bandit, index: np.ndarray) -> None:
        policy, features, own = self._policy, self._policy.model.features, other.model.features
        if isinstance(features, NetworkFeatures) and isinstance(own, NetworkFeatures):
            trained = set(map(id, features.learned()))  # A checkpoint may have brought other frozen weights.
            for source, target in zip(features.variables, own.variables, strict=True):
                target.assign(target if id(source) in trained else source)
        if len(index):
            rows = take_rows({name: self._rows[name] for name in ("obs", "actions", "rewards")}, index)
            other.learn_on_batch(rows | {"actions": other.codec.ids_of(rows["actions"])})
        other.codec.arm_set.set_state(self._state)
        other.parts.clock.advance(policy.timestep - other.timestep)

    def _subtract(self, other: Bandit, index: np.ndarray) -> None:
        """Takes the rows `index` out of the regressions, each at the chance that it is in them."""
        model, codec, ridge = other.model, other.codec, other.model.ridge
        root, theta, tallies = (each.numpy().copy() for each in (ridge.root, ridge.theta, ridge.tallies))
        low, high = other.config.get("reward_range") or (-np.inf, np.inf)
        owners = (self._rows["actions"][index].astype(np.int64) - codec.start) * (ridge.count > 1)
        for owner in np.unique(owners):
            own, moments = index[owners == owner], np.zeros((ridge.size + 1, ridge.size + 1))
            for part in np.array_split(own, 1 + len(own) // rows_at_once(ridge.size)):
                rows = take_rows({name: self._rows[name] for name in ("obs", "actions", "rewards")}, part)
                obs, arms = codec.played_only(rows["obs"], rows["actions"])
                x = model.featurizer.played(codec.encode_obs(obs), arms).numpy()
                rewards = np.clip(rows["rewards"], low, high)
                if model.offsets is not None:
                    sums = self._share * np.column_stack([x, rewards, np.ones(len(x))])
                    model.offsets.sums.value.scatter_nd_sub(arms[:, None], sums)
                whitened = np.column_stack([x @ root[owner].T, rewards - x @ theta[owner]])
                moments += self._share * whitened.T @ whitened
            left, axes = np.linalg.eigh(np.eye(ridge.size) - moments[:-1, :-1])
            rescale = axes.T / np.sqrt(np.where(left > 0, left, 1))[:, None]  # Rows cannot take out more than is there.
            root[owner], explained = rescale @ root[owner], rescale @ moments[:-1, -1]
            theta[owner] -= explained @ root[owner]
            tallies[owner] -= self._share * len(own), moments[-1, -1] + explained @ explained
        for variable, value in ((ridge.root, root), (ridge.theta, theta), (ridge.tallies, np.maximum(tallies, 0))):
            variable.assign(value)

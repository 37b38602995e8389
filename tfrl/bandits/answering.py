"""The first layer of the `Bandit` mixin: its answers to requests, in Python and in an export."""

from collections.abc import Callable, Hashable, Sequence
from typing import cast

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests
from tfrl.bandits.arm_choice import NODES, ArmDistribution
from tfrl.bandits.calls import Calls, FairLock
from tfrl.bandits.candidates import has_items, refuse_unknown_items
from tfrl.bandits.codec import BanditCodec, CandidateCodec
from tfrl.bandits.exploration import ArmExploration
from tfrl.bandits.feature_maps import NetworkFeatures
from tfrl.bandits.linear import LinearModel
from tfrl.bandits.serving import SLATE, Guard
from tfrl.bandits.slates import Slates
from tfrl.bandits.table_codec import TableCodec, TableSpace
from tfrl.bandits.table_serving import RawColumns
from tfrl.config import Option
from tfrl.errors import ConfigError, DataError, NonFiniteError
from tfrl.export.signatures import Endpoint
from tfrl.export.writing import destination
from tfrl.models.layers import portable_convolutions
from tfrl.nests import Columns, Nest
from tfrl.policy.mixins import Scores
from tfrl.policy.policy import ConfigT
from tfrl.storage.paths import PathLike

OVERFLOW = "Scale the features and rewards down: their squares must fit float64."
_POSITIVE = Option(None, kind=int, low=1)
_USUAL_SLATE = 10


class Answering(Scores[ConfigT]):
    """Threads take turns at every public method, so none sees part of an update."""

    codec: BanditCodec
    exploration: ArmExploration
    model: LinearModel
    action_space: "gym_spaces.Discrete[np.integer]"

    def setup(self) -> None:
        self._turn = FairLock()
        self._make_calls()
        self._slates = Slates(self.parts.actor, self.parts.network)
        self._slate_size: int | None = None

    def _make_codec(self) -> BanditCodec:
        if isinstance(self.observation_space, TableSpace):
            return TableCodec(self.observation_space, self.action_space)
        if has_items(self.observation_space):
            return CandidateCodec(self.observation_space, self.action_space)
        return BanditCodec(self.observation_space, self.action_space)

    def _acting_columns(self, obs: Nest, state: Sequence[Nest] | None, explore: bool) -> Columns:
        """`action_prob` is the probability with which each arm was drawn."""
        with self._turn:
            columns = self._serve(("act", explore), lambda obs: self.parts.actor.act(obs, [], explore)[0], obs, state)
            _check_scores(columns["action_dist_inputs"])
            columns["actions"] = self.codec.names_of(columns["actions"])
            return columns

    def scores(self, obs: Nest) -> np.ndarray:  # type: ignore[override]  # It has no state to take.
        """Each arm's expected reward, [B, K]. Masks do not change it."""
        return _check_scores(self._serve("scores", lambda obs: self._scores(obs, []), obs))

    def action_probabilities(self, obs: Nest) -> np.ndarray:
        """The probabilities [B, K] from which `compute_actions` draws."""

        def probabilities(obs: Nest) -> tuple[tf.Tensor, tf.Tensor]:
            dist = self.parts.actor.distribution(obs, [], explore=True)
            return self.exploration.probabilities(dist), dist.inputs

        probs, scores = self._serve("probabilities", probabilities, obs)
        _check_scores(scores)
        return probs

    def compute_log_likelihoods(
        self, actions: Nest, obs_batch: Nest, state_batches: Sequence[Nest] | None = None
    ) -> np.ndarray:
        """The log [B] of the `action_probabilities` of `actions`."""
        probs, actions = self.action_probabilities(obs_batch), self.codec.actions_of(actions)
        if actions.shape != probs.shape[:1]:
            raise DataError(f"actions has shape {actions.shape}, but obs has {len(probs)} rows.")
        refuse_unknown_items(actions, np.ones(probs.shape, bool), self.codec.start)
        with np.errstate(divide="ignore"):
            return np.log(probs[np.arange(len(probs)), actions - self.action_space.start])

    def top_k(self, obs: Nest, k: int) -> np.ndarray:
        """The `k` allowed arms with the highest expected rewards, best first: [B, k]."""
        k = _POSITIVE.check(k, "k")

        def allowed_scores(obs: Nest) -> tuple[tf.Tensor, tf.Tensor]:
            dist = cast(ArmDistribution, self.parts.actor.distribution(obs, [], explore=False))
            return dist.inputs, dist.logits

        scores, allowed = self._serve("top_k", allowed_scores, obs)
        _check_scores(scores)
        counts = np.isfinite(allowed).sum(1)
        if (counts < k).any():
            row = int((counts < k).argmax())
            raise DataError(f"k is {k}, but obs has only {counts[row]} candidates in row {row}.")
        return self.codec.names_of(np.argsort(-allowed, 1, kind="stable")[:, :k] + self.action_space.start)

    def compute_slates(self, obs: Nest, k: int, *, explore: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """(`k` different arms for each row, the probability of each given those before it), both [B, k].

        A slot for which no arm is left has probability 0, and holds -1 or an empty id.
        """
        k, explore = _POSITIVE.check(k, "k"), bool(explore)
        with self._turn:
            obs = self.codec.check_obs(obs, final=np.True_)
            self.codec.warn_of_floor(obs, self.config.get("probability_floor"))
            drawn, scores = self._run((SLATE, k, explore), lambda obs: self._slates.draw(obs, k, explore), obs)
            _check_scores(scores)
            return self.codec.names_of(drawn["actions"]), drawn["action_prob"]

    def slot_probabilities(self, obs: Nest, before: np.ndarray, explore: bool) -> np.ndarray:
        """For `tfrl.ope`: [B, K], for the slot that follows the zero-based arms `before` [B, j], on checked `obs`."""

        def probabilities(obs: Nest, before: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return self._slates.probabilities(obs, before, explore)

        with self._turn:
            self.codec.warn_of_floor(obs, self.config.get("probability_floor"))
            probs, scores = self._run(("slot", explore), probabilities, obs, before=before)
        _check_scores(scores)
        return probs

    def _serve(
        self, key: Hashable, function: Callable[[Nest], Nest], obs: Nest, state: Sequence[Nest] | None = None
    ) -> Nest:
        with self._turn:
            obs, _ = self.parts.actor.checked(obs, state)
            self.codec.warn_of_floor(obs, self.config.get("probability_floor"))
            return self._run(key, function, obs)

    def _run(self, key: Hashable, function: Callable[..., Nest], obs: Nest, **more: np.ndarray) -> Nest:
        columns, step = {"obs": obs, **more}, self.codec.rows_at_once
        if step is None or (count := len(nests.flatten(obs)[0])) <= step:
            return self._calls.run(key, lambda columns: function(**columns), columns)
        pieces = (nests.map_leaves(lambda leaf, at=at: leaf[at : at + step], columns) for at in range(0, count, step))
        results = [self._run(key, function, **piece) for piece in pieces]
        return nests.map_leaves(lambda *parts: np.concatenate(parts), *results)

    def _follow_roster(self) -> None:
        if self._traced_for != self.codec.roster.kind:
            self._retrace()

    def _retrace(self) -> None:
        self.parts.compiler.clear()
        self._make_calls()

    def _make_calls(self) -> None:
        numbers = int(self.action_space.n) * max(self.model.ridge.size, NODES)
        self._calls, self._traced_for = Calls(self.parts.compiler, self.codec, numbers), self.codec.roster.kind

    def export_model(self, path: PathLike, *, slate_size: int | None = None, **options: str | None) -> None:
        """`slate_size` is the length of what the signature `slate` gives: by default 10, or all arms if fewer."""
        features, codec = self.model.features, self.codec
        has_categories = isinstance(codec, TableCodec) and any(each.vocabulary for each in codec.table.columns)
        if has_categories and destination(path, options.get("format"))[1] is not None:
            raise ConfigError("A table's categories need lookup tables, which only a SavedModel holds. Export that.")
        with (
            self._turn,
            portable_convolutions(features.network() if isinstance(features, NetworkFeatures) else self.model),
        ):
            self._slate_size = None if slate_size is None else _POSITIVE.check(slate_size, "slate_size")
            super().export_model(path, **options)

    def _endpoints(self) -> dict[str, Endpoint]:
        size = self._slate_size or min(_USUAL_SLATE, int(self.action_space.n))
        slate: dict[str, Endpoint] = {SLATE: lambda obs, _: self._slates.draw(obs, size, True)[0]}
        endpoints = Guard(self.codec, self._scores).around(super()._endpoints() | slate)
        if not isinstance(self.codec, TableCodec):
            return endpoints
        raw = RawColumns(self.codec.table)
        self.codec.tables = list(raw.lookups.values())
        return {name: raw.around(endpoint) for name, endpoint in endpoints.items()}


def _check_scores(scores: np.ndarray) -> np.ndarray:
    if np.count_nonzero(np.isfinite(scores)) != scores.size:
        row = np.argwhere(~np.isfinite(scores))[0, 0]
        raise NonFiniteError(f"obs gives a score that is not finite in row {row}. {OVERFLOW}")
    return scores

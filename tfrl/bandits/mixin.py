"""The mixin that makes a policy a bandit: its update, and what a service asks of it."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl.bandits.calls import Calls, FairLock
from tfrl.bandits.candidates import has_items, refuse_unknown_items
from tfrl.bandits.codec import BanditCodec, CandidateCodec
from tfrl.bandits.serving import Guard
from tfrl.config import Option
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import CheckpointError, ConfigError, DataError, NonFiniteError
from tfrl.export.signatures import Endpoint
from tfrl.graph.variables import as_tf
from tfrl.nests import Columns, Nest
from tfrl.policy.mixins import Scores
from tfrl.policy.policy import ConfigT, parts_of
from tfrl.policy.reports import SKIPPED, LearnResult, report
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import as_array
from tfrl.spaces.saved import discrete
from tfrl.storage.paths import PathLike

_POSITIVE = Option(None, kind=int, low=1)
_REGRET = "cumulative_regret"
# A runner records these, but they say nothing about a one-step decision.
_UNREAD = {"new_obs", "terminateds", "truncateds", "action_logp", "action_dist_inputs", "infos"}
_OVERFLOW = "Scale the features and rewards down: their squares must fit float64."


class Bandit(Scores[ConfigT]):
    """Learns by fitting a linear model exactly. Its public methods may be called from several threads."""

    codec: BanditCodec
    exploration: Any
    action_space: Any
    observation_space: Any

    def setup(self) -> None:
        self._turn = FairLock()
        self._calls = Calls(parts_of(self).compiler, self.codec)
        self._regret = 0.0
        self._has_warned = False

    def _make_codec(self) -> BanditCodec:
        codec_class = CandidateCodec if has_items(self.observation_space) else BanditCodec
        return codec_class(self.observation_space, self.action_space)

    # Serving.

    def _tfrl_acting_columns(self, obs: Nest, state: Sequence[Nest] | None, explore: bool) -> Columns:
        """`action_prob` is the probability with which each arm was drawn."""
        columns = self._serve(("act", explore), lambda obs: parts_of(self).actor.act(obs, [], explore)[0], obs, state)
        _check_scores(columns["action_dist_inputs"])
        return columns

    def scores(self, obs: Any) -> np.ndarray:
        """Each arm's expected reward, [B, K]. Masks do not change it."""
        return _check_scores(self._serve("scores", lambda obs: self._scores(obs, []), obs))

    def action_probabilities(self, obs: Any) -> np.ndarray:
        """The probabilities [B, K] from which `compute_actions` draws."""

        def probabilities(obs: Any) -> tuple[tf.Tensor, tf.Tensor]:
            dist = parts_of(self).actor.distribution(obs, [], explore=True)
            return self.exploration.probabilities(dist), dist.inputs

        probs, scores = self._serve("probabilities", probabilities, obs)
        _check_scores(scores)
        return probs

    def compute_log_likelihoods(
        self, actions: Any, obs_batch: Any, state_batches: Sequence[Nest] | None = None
    ) -> np.ndarray:
        """The log [B] of the `action_probabilities` of `actions`."""
        probs, actions = self.action_probabilities(obs_batch), as_array(actions, "actions", np.int64)
        if actions.shape != probs.shape[:1]:
            raise DataError(f"actions has shape {actions.shape}, but obs has {len(probs)} rows.")
        refuse_unknown_items(actions, np.ones(probs.shape, bool), self.action_space.start)
        with np.errstate(divide="ignore"):
            return np.log(probs[np.arange(len(probs)), actions - self.action_space.start])

    def top_k(self, obs: Any, k: int) -> np.ndarray:
        """The `k` allowed arms with the highest expected rewards, best first: [B, k]."""
        k = _POSITIVE.check(k, "k")

        def allowed_scores(obs: Any) -> tuple[tf.Tensor, tf.Tensor]:
            dist = parts_of(self).actor.distribution(obs, [], explore=False)
            return dist.inputs, dist.distribution.logits

        scores, allowed = self._serve("top_k", allowed_scores, obs)
        _check_scores(scores)
        counts = np.isfinite(allowed).sum(1)
        if (counts < k).any():
            row = int((counts < k).argmax())
            raise DataError(f"k is {k}, but obs has only {counts[row]} candidates in row {row}.")
        return np.argsort(-allowed, 1, kind="stable")[:, :k] + self.action_space.start

    def _serve(self, key: Any, function: Callable[[Any], Any], obs: Any, state: Any = None) -> Any:
        with self._turn:
            obs, _ = parts_of(self).actor.checked(obs, state)
            return self._calls.run(key, lambda columns: function(columns["obs"]), {"obs": obs})

    # Learning.

    def update(self, batch: SampleBatch) -> dict[str, Any]:
        is_finite = self.model.partial_fit(batch["obs"], batch["rewards"], batch["actions"], batch.get("weights"))
        parts_of(self).learner.num_updates.assign_add(tf.cast(is_finite, tf.int64))
        return {SKIPPED: ~is_finite}

    def learn_on_batch(
        self, batch: Mapping[str, Any], *, num_epochs: int = 1, minibatch_size: int | None = None, shuffle: bool = True
    ) -> LearnResult:
        """Adds the rows' `obs`, `actions`, `rewards` and `weights`, if any, to the regression: all of them or none.

        The fit is exact, so neither the order of the rows nor their division into batches matters.
        """
        start = time.perf_counter()
        if num_epochs != 1 or minibatch_size is not None:
            raise ConfigError("A bandit fits each row once, exactly, so it takes no num_epochs or minibatch_size.")
        if not isinstance(batch, Mapping):
            raise DataError(f"A batch is a tfrl.SampleBatch or a dict of columns, not {type(batch).__name__}.")
        for name in ("obs", "actions", "rewards"):
            if name not in batch:
                raise DataError(f"The batch has no column {name!r}; a bandit learns from obs, actions and rewards.")
        with self._turn:
            parts, read = parts_of(self), {name: column for name, column in batch.items() if name not in _UNREAD}
            rows = parts.learner.layout.checked(read) if "loss_mask" in read else self.codec.check_batch(read)
            count = len(rows["rewards"])
            regret = _total_regret(batch, count)
            outputs = self._calls.run(("learn", parts.clock.counts_updates), self._learn, rows, learns=True)
            try:
                result = report(outputs, count)
            except NonFiniteError:
                raise NonFiniteError(f"The update overflowed, so it was not applied. {_OVERFLOW}") from None
            stats = result["learner_stats"]
            if regret is not None:
                stats[_REGRET] = self._regret = self._regret + regret
        stats["update_latency"] = time.perf_counter() - start
        if regret is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"The batch's infos carry no 'regret', so {_REGRET} is not reported.", stacklevel=2)
        return result

    def _learn(self, rows: dict[str, Any]) -> dict[str, Any]:
        return parts_of(self).learner.run_updates(rows, 1, None, False)

    def observe(self, trajectory: Mapping[str, Nest]) -> SampleBatch:
        with self._turn:
            return super().observe(trajectory)

    # Arms.

    def add_arm(self) -> int:
        """Adds an untried arm and returns its action. The action space, and any `action_mask`, grow by one."""
        if isinstance(self.codec, CandidateCodec):
            raise ConfigError('This bandit scores whatever is in obs["item"], so a new item needs no add_arm.')
        with self._turn:
            self._resize(int(self.action_space.n) + 1)
            return int(self.action_space.start + self.action_space.n) - 1

    def grow_to(self, action_space: gym_spaces.Space) -> None:
        """Takes on the arms of a checkpoint."""
        if isinstance(self.codec, CandidateCodec) or not isinstance(action_space, gym_spaces.Discrete):
            return
        if action_space.n > self.action_space.n:
            self._resize(int(action_space.n))

    def _resize(self, arms: int) -> None:
        """Replaces the model by one with this many arms, of which the first keep what they have learned."""
        parts, before, old = parts_of(self), (self.observation_space, self.action_space), self.model
        self.action_space = discrete(arms, self.action_space.start, self.action_space.dtype.type)
        try:
            if self.codec.mask is not None:
                mask = _resized_mask(self.observation_space[MASK_KEY], arms)
                self.observation_space = gym_spaces.Dict({**self.observation_space.spaces, MASK_KEY: mask})
            self._tfrl_run_hook(self._hooks.validate_spaces)
            self.codec.use_spaces(self.observation_space, self.action_space)
            self.model = parts.network.adopt(self._tfrl_make_model())
            self.dist_class = parts.network.dist_class
        except BaseException:
            self.observation_space, self.action_space = before
            self.codec.use_spaces(*before)
            raise
        for index, (target, source) in enumerate(zip(self.model.variables, old.variables, strict=True)):
            value = source.numpy()
            target.assign(np.concatenate([value[:arms], target.numpy()[len(value) :]]) if value.ndim else value)
            parts.variables.by_name[f"model/{index}"] = as_tf(target)
        parts.compiler.clear()
        self._calls = Calls(parts_of(self).compiler, self.codec)

    # State.

    def get_weights(self) -> dict[str, np.ndarray]:
        with self._turn:
            return super().get_weights()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes another bandit's weights, and with them any arms that it has gained."""
        with self._turn:
            self._restore(weights, super().set_weights)

    def get_state(self) -> dict[str, np.ndarray]:
        with self._turn:
            return super().get_state() | {_REGRET: np.array(self._regret)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if not isinstance(state, Mapping) or _REGRET not in state:
            raise CheckpointError("That is not the state of a bandit: give what its get_state returned.")
        with self._turn:
            self._restore({name: value for name, value in state.items() if name != _REGRET}, super().set_state)
            self._regret = float(state[_REGRET])

    def _restore(self, values: Mapping[str, np.ndarray], write: Callable[[Any], None]) -> None:
        ridge, arms = self.model.ridge, int(self.action_space.n)
        names = {id(variable): name for name, variable in parts_of(self).variables.by_name.items()}
        given = values if isinstance(values, Mapping) else {}
        lambda_, theta = (given.get(names[id(as_tf(each))]) for each in (ridge.lambda_, ridge.theta))
        own_lambda = self.config.model["lambda_"]
        if lambda_ is not None and np.ndim(lambda_) == 0 and not math.isclose(lambda_, own_lambda):
            raise CheckpointError(f"The saved model was fitted with lambda_={lambda_}, not {own_lambda}.")
        saved_arms = len(theta) if theta is not None and np.shape(theta)[1:] == (ridge.size,) else arms
        if saved_arms == arms or isinstance(self.codec, CandidateCodec):
            write(values)
            return
        state = self.get_state()
        self._resize(saved_arms)
        try:
            write(values)
        except CheckpointError:
            self.set_state(state)
            raise

    def save(self, path: PathLike) -> None:
        with self._turn:
            super().save(path)

    def export_model(self, path: PathLike, **options: Any) -> None:
        with self._turn:
            super().export_model(path, **options)

    def _endpoints(self) -> dict[str, Endpoint]:
        return Guard(self.codec, self._scores, int(self.action_space.start)).around(super()._endpoints())


def _check_scores(scores: np.ndarray) -> np.ndarray:
    if np.count_nonzero(np.isfinite(scores)) != scores.size:
        row = np.argwhere(~np.isfinite(scores))[0, 0]
        raise NonFiniteError(f"obs gives a score that is not finite in row {row}. {_OVERFLOW}")
    return scores


def _total_regret(batch: Mapping[str, Any], count: int) -> float | None:
    """The sum over `infos`, which is a dict for each row or a dict of columns. None if no row has a regret."""
    infos = batch.get("infos")
    if infos is None or (isinstance(infos, Mapping) and "regret" not in infos):
        return None
    if isinstance(infos, Mapping):
        regrets = np.asarray(infos["regret"])
    else:
        infos = np.asarray(infos, object)
        found = [info.get("regret") if isinstance(info, Mapping) else None for info in infos.flat]
        if all(each is None for each in found):
            return None
        regrets = np.array([0.0 if each is None else each for each in found], object).reshape(infos.shape)
    if "loss_mask" in batch:
        regrets = regrets[np.asarray(batch["loss_mask"], bool)]
    if regrets.size != count:
        raise DataError(f"infos has {regrets.size} rows, but the batch's other columns have {count}.")
    return float(as_array(regrets, "infos['regret']", np.float64).sum())


def _resized_mask(mask: Any, arms: int) -> gym_spaces.Space:
    if isinstance(mask, gym_spaces.Box):
        return gym_spaces.Box(mask.low.min(), mask.high.max(), (arms,), mask.dtype.type)
    if isinstance(mask, gym_spaces.MultiDiscrete):
        return gym_spaces.MultiDiscrete([2] * arms, mask.dtype.type)
    return gym_spaces.MultiBinary(arms)

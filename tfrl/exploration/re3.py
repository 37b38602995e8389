"""RE3: a reward for novel states, from a random encoder (Seo et al. 2021, arXiv:2102.09430)."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfrl import losses, schedules
from tfrl.codec.normalizers import RunningMoments
from tfrl.config.options import Option, check_keys
from tfrl.config.sections import ENCODER_OPTIONS, merge_exploration
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, DataError, suggest, warn_idle
from tfrl.exploration.base import Draw, Exploration, Explorer, exploration_class, make_exploration, setting
from tfrl.exploration.neighbours import EmbeddingMemory
from tfrl.exploration.random_encoder import RandomEncoder
from tfrl.graph import seeds
from tfrl.graph.variables import AddVariable
from tfrl.models.distributions import ActionDistribution
from tfrl.nests import Nest
from tfrl.schedules import Schedule

LEARNER_COLUMNS = ("obs_embeds", "embed_ids")  # Only the learner's postprocessing adds these.
_NAMED_SCHEDULES = ("constant", "linear_decay")
_BETA, _RHO = 0.005, 0.01
_WEIGHT = Option(None, kind=Schedule, low=0)
# A bonus at every step pays for not finishing, so some hundreds of them must add up to less than a rare reward.
_SHARE_OF_LARGEST = 0.005
_ROUNDING = 1e-6  # What centring leaves of rewards that are all alike, as a share of its offset.


def update_beta(beta_schedule: str | Schedule, beta: float, rho: float, step: int) -> float:
    """Gives the weight of RE3's bonus at some point of a run.

    Args:
        beta_schedule: "constant" gives `beta`. "linear_decay", as RLlib names it, gives beta (1 - rho)^step. A schedule
            gives its own value.
        beta: The initial weight.
        rho: The rate of "linear_decay".
        step: Calls of `train()` so far; for a schedule, environment steps.

    Example:
        ```python
        assert tfrl.exploration.update_beta("linear_decay", beta=0.4, rho=0.5, step=2) == 0.1
        ```
    """
    beta = Option(None, kind=float, low=0).check(beta, "beta")
    step = Option(None, kind=float, low=0).check(step, "step")
    weight, decay = _parse_weight(beta_schedule, beta, rho, "")
    return schedules.number_at(weight, step) * decay**step


def _parse_weight(beta_schedule: str | Schedule, beta: object, rho: float, prefix: str) -> tuple[Schedule, float]:
    """(the weight by environment step, the factor that each `train()` puts on it)."""
    weight = _WEIGHT.check(beta, f"{prefix}beta")
    rho = Option(None, kind=float, low=0, high=1).check(rho, f"{prefix}rho")
    if not isinstance(beta_schedule, str):
        return _WEIGHT.check(beta_schedule, f"{prefix}beta_schedule"), 1.0
    if beta_schedule not in _NAMED_SCHEDULES:
        raise ConfigError(
            f"Unknown {prefix}beta_schedule {beta_schedule!r}. {suggest(beta_schedule, _NAMED_SCHEDULES)} "
            "It can also be a schedule, [[step, value], ...]."
        )
    return weight, 1 - rho if beta_schedule == "linear_decay" else 1.0


class RE3(Exploration):
    """Adds a bonus for novel observations to each reward (Seo et al. 2021, arXiv:2102.09430).

    The bonus is `beta * log(1 + d / std)`. `d` is the distance from the embedding of a row's `obs` to the `k_nn`-th
    nearest among the other rows of its batch and a memory. `std` is the standard deviation of every `d` so far, this
    batch's included, and at least a thousandth of their mean. With too few rows the farthest stands in, and a lone row
    gets 0. A row is never its own neighbour, even if replay draws it twice or it is still in the memory. Another visit
    to the same state is a neighbour, at distance 0.

    On-policy, the batch is the sampled fragment, and the bonus joins its rewards before `postprocess_fn`. Off-policy,
    the batch is the rows of one update. Replay keeps the plain reward and the embedding, which takes
    `4 * embeds_dim + 8` more bytes a row, and the bonus is computed anew at each draw. An n-step row gets one bonus,
    its first step's. `compute_td_error` and `compute_gradients` see the bonus, and move neither memory nor statistics.

    The column `intrinsic_rewards` holds the bonus, which `rewards` includes. `obs_embeds` holds a row's embedding, and
    `embed_ids` the number that tells it from its copies. Keep those two in a replay buffer of your own.
    The metrics `intrinsic_reward_mean`, `re3_beta` and `re3_distance_std` under `learners` are the mean bonus, the
    present weight and `std`. On-policy, the first is also under `env_runners`.

    The encoder scales a bounded `Box` into [-1, 1] by its bounds, so stored embeddings stay valid. A `Box` without
    bounds is standardised if the policy's observations are, by statistics of the encoder's own, and rows are then
    embedded anew at each draw. The learner holds the only encoder, memory and statistics. They are in checkpoints, and
    not in exports.

    Ape-X's runners write straight to replay, so there the learner embeds rows as they are drawn, and fills the memory
    with them. A row's first priority has no bonus, and a row of `data=` counts as two visits while it is in the memory.

    Args:
        policy: The policy that explores.
        embeds_dim: The size of an embedding.
        encoder_net_config: Any of `fcnet_hiddens`, `fcnet_activation`, `conv_filters` and `post_fcnet_hiddens`, where
            the encoder should differ from the policy's model. It is never recurrent.
        k_nn: Which neighbour counts, from 1.
        memory_size: How many of the latest embeddings the memory keeps. 0: the batch alone.
        beta: The weight of the bonus, 0 or more: a number, a schedule or "auto". A number is in the loss's units, after
            `clip_rewards` and `normalize_rewards`. "auto" is the larger of two amounts, over all rewards so far: their
            steady part, |mean| - standard deviation, and 0.005 of the largest in size. Centred rewards have no steady
            part. Until a reward is not 0, it is 0.005.
        beta_schedule: "constant"; or "linear_decay", RLlib's name for beta (1 - rho)^n after n calls of `train()`; or
            `[[step, value], ...]`, which gives the weight itself by environment step, in place of `beta`.
        rho: The rate of "linear_decay".
        random_timesteps: Uniform actions at the start. By default as many as `sub_exploration` takes.
        sub_exploration: The `exploration_config` that chooses the actions. By default it is the algorithm's own, with
            which a partial dict such as `{"final_epsilon": 0.1}` merges.

    Example:
        ```python
        ppo = tfrl.PPO("MountainCar-v0", exploration_config={"type": "RE3", "beta": "auto"})
        ```
    """

    wraps_another = True

    def __init__(
        self,
        policy: Explorer,
        *,
        embeds_dim: int = 128,
        encoder_net_config: Mapping[str, Any] | None = None,
        k_nn: int = 5,
        memory_size: int = 10_000,
        beta: Schedule | Literal["auto"] = _BETA,
        beta_schedule: str | Schedule = "constant",
        rho: float = _RHO,
        random_timesteps: int | None = None,
        sub_exploration: Mapping[str, Any] | None = None,
    ) -> None:
        self.sub_exploration = _make_sub_exploration(policy, sub_exploration)
        warm_up = self.sub_exploration.random_timesteps if random_timesteps is None else random_timesteps
        super().__init__(policy, random_timesteps=warm_up)
        self._width = setting("embeds_dim", embeds_dim, int, low=1)
        self._k = setting("k_nn", k_nn, int, low=1)
        memory_size = setting("memory_size", memory_size, int, low=0)
        if (is_auto := isinstance(beta, str)) and beta != "auto":
            raise ConfigError(f'exploration_config.beta must be a number, a schedule or "auto", not {beta!r}.')
        beta = 1.0 if is_auto else beta  # A factor on the automatic weight.
        weight, self._decay = _parse_weight(beta_schedule, beta, rho, "exploration_config.")
        layers = check_keys(
            ENCODER_OPTIONS,
            {} if encoder_net_config is None else encoder_net_config,
            "exploration_config.encoder_net_config",
            {name: policy.config.model[name] for name in ENCODER_OPTIONS},
        )
        self._is_learner = policy.runner_index is None
        if not self._is_learner:
            return
        _warn_if_overruled(beta_schedule, _WEIGHT.check(beta, "beta"), rho)
        is_normalized = policy.codec.obs_normalizer is not None and not policy.codec.is_legacy
        add = (lambda name, value, _: policy.add_variable(f"re3/encoder/{name}", value)) if is_normalized else None
        # A seed of its own, so that turning RE3 on changes no other network's first weights.
        with seeds.seeded_layers(seeds.derive(policy.config.drawn_seed, 30)):
            self._encoder = RandomEncoder(policy.observation_space, {**policy.config.model, **layers}, self._width, add)
        for name, reason in self._encoder.idle_settings.items():
            if layers[name] != policy.config.model[name]:
                warn_idle(f"exploration_config.encoder_net_config.{name}", reason)
        for index, variable in enumerate(self._encoder.variables):
            policy.add_variable(f"re3/encoder/{index}", variable)
        self._memory = EmbeddingMemory(policy.add_variable, "re3/memory", memory_size, self._width)
        self._moments = RunningMoments(policy.add_variable, "re3/distances", (), "learner")
        self._weight = policy.add_schedule("re3/beta", weight)
        self._auto = None
        if is_auto and isinstance(beta_schedule, str):
            self._auto = AutoWeight(
                policy.add_variable, "re3/rewards", lambda: (losses.reward_scale(policy), losses.reward_offset(policy))
            )
        self._iterations = policy.add_variable("re3/iterations", 0)
        self._next_id = policy.add_variable("re3/next_id", 0)
        self._last_bonus = policy.add_variable("re3/last_bonus", 0.0)

    @property
    def random_timesteps(self) -> int:
        """For this many steps at the start, the sub-exploration's actions are uniform."""
        return self.sub_exploration.random_timesteps

    @random_timesteps.setter
    def random_timesteps(self, steps: int) -> None:
        self.sub_exploration.random_timesteps = steps

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        return self.sub_exploration.explore(dist, state, seed)

    def explore_or_warm_up(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        return self.sub_exploration.explore_or_warm_up(dist, state, seed)

    def initial_state(self) -> list[np.ndarray]:
        return self.sub_exploration.initial_state()

    def postprocess(self, fragment: SampleBatch) -> Mapping[str, Nest]:
        columns = dict(self.sub_exploration.postprocess(fragment.copy()))
        if not self._is_learner:
            return columns
        shape = tf.shape(fragment["loss_mask"])  # [T, N]
        if "embed_ids" not in fragment:
            self._encoder.observe(fragment.raw, fragment["loss_mask"])
        embeds, is_real = self._embed(fragment)
        known = tf.reshape(fragment["embed_ids"], [-1]) if "embed_ids" in fragment else None
        ids = self._new_ids(is_real) if known is None else known
        columns["obs_embeds"] = tf.reshape(embeds, [shape[0], shape[1], self._width])
        columns["embed_ids"] = tf.reshape(ids, shape)
        if not self.policy.config.replays:
            rewards = columns.get("rewards", fragment["rewards"])
            if known is not None:  # Postprocessed before: the new bonus replaces the old.
                rewards -= fragment.get("intrinsic_rewards", 0.0)
            columns |= self._with_bonus(rewards, embeds, is_real, known, record=True)
        if known is None:
            self._memory.add(embeds, ids, is_real)
        return columns

    def before_loss(self, batch: SampleBatch) -> Mapping[str, Nest]:
        return self._replayed(batch, self.sub_exploration.before_loss(batch.copy()), record=False)

    def prepare_for_update(self, batch: SampleBatch) -> Mapping[str, Nest]:
        return self._replayed(batch, self.sub_exploration.prepare_for_update(batch.copy()), record=True)

    def end_iteration(self) -> None:
        self.sub_exploration.end_iteration()
        if self._is_learner:
            self._iterations.assign_add(1)

    def stats(self) -> dict[str, tf.Tensor]:
        stats = self.sub_exploration.stats()
        if not self._is_learner:
            return stats
        return stats | {
            "intrinsic_reward_mean": self._last_bonus,
            "re3_beta": self._beta(),
            "re3_distance_std": self._spread(),
        }

    def _replayed(self, batch: SampleBatch, columns: Mapping[str, Nest], record: bool) -> Mapping[str, Nest]:
        """`columns`, with a fresh bonus on the rewards of rows from replay. State changes only if `record` is true."""
        if not (self._is_learner and self.policy.config.replays):
            return columns
        if record and "embed_ids" not in batch:
            self._encoder.observe(batch.raw, batch.get("loss_mask", tf.ones_like(batch["rewards"], tf.bool)))
        embeds, is_real = self._embed(batch)
        ids = None
        if "embed_ids" in batch:
            ids = tf.reshape(batch["embed_ids"], [-1])
        elif "row_ids" in batch:  # Made negative, to keep clear of `embed_ids`.
            ids = -1 - tf.cast(tf.reshape(batch["row_ids"], [-1]), tf.int64)
        rewards = columns.get("rewards", batch["rewards"])
        added = self._with_bonus(rewards, embeds, is_real, ids, record)
        if record and ids is not None and "embed_ids" not in batch:
            # These went from a runner straight to replay, as in Ape-X, so the memory first sees them here.
            self._memory.add(embeds, ids, self._memory.lacks(ids, is_real))
        shape = tf.concat([tf.shape(rewards), [self._width]], 0)
        return {**columns, **added, "obs_embeds": tf.reshape(embeds, shape)}

    def _embed(self, batch: SampleBatch) -> tuple[tf.Tensor, tf.Tensor]:
        """(embeddings [rows, D], which rows are real [rows]), whatever the batch's leading axes."""
        is_current = "obs_embeds" in batch and self._encoder.is_fixed
        embeds = batch["obs_embeds"] if is_current else self._encoder(batch.raw["obs"])
        if embeds.shape[-1] != self._width:
            raise DataError(f"obs_embeds has the shape {embeds.shape}, but embeds_dim is {self._width}.")
        embeds = tf.reshape(tf.cast(embeds, tf.float32), [-1, self._width])
        # A compiled loop reports a NaN only afterwards, and it must not have stuck in the memory.
        is_real = tf.reduce_all(tf.math.is_finite(embeds), -1)
        if "loss_mask" in batch:
            is_real &= tf.reshape(batch["loss_mask"], [-1])
        return tf.where(is_real[:, None], embeds, 0.0), is_real

    def _new_ids(self, is_real: tf.Tensor) -> tf.Tensor:
        ones = tf.ones_like(is_real, tf.int64)
        return self._next_id.assign_add(tf.reduce_sum(ones)) - tf.cumsum(ones, reverse=True)

    def _with_bonus(
        self, rewards: tf.Tensor, embeds: tf.Tensor, is_real: tf.Tensor, ids: tf.Tensor | None, record: bool
    ) -> dict[str, tf.Tensor]:
        """The columns "rewards" and "intrinsic_rewards". Unless `record` is true, the statistics are put back."""
        distances, is_measured = self._memory.distances(embeds, is_real, ids, self._k)
        # The batch counts in its own standard deviation, or the first would have none.
        moved = self._moments.variables + (self._auto.variables if self._auto else [])
        before = [(each, each.read_value()) for each in moved]
        self._moments.update(distances, is_measured)
        if self._auto is not None:
            self._auto.observe(tf.reshape(rewards, [-1]), is_real)
        bonus = self._beta() * tf.math.log1p(tf.math.divide_no_nan(distances, self._spread()))
        if record:
            count = tf.reduce_sum(tf.cast(is_real, tf.float32))
            self._last_bonus.assign(tf.math.divide_no_nan(tf.reduce_sum(bonus), count))
        else:
            for variable, value in before:
                variable.assign(value)
        bonus = tf.reshape(tf.cast(bonus, rewards.dtype), tf.shape(rewards))
        return {"rewards": rewards + bonus, "intrinsic_rewards": bonus}

    def _beta(self) -> tf.Tensor:
        decay = tf.constant(self._decay, tf.float64) ** tf.cast(self._iterations, tf.float64)
        return self._weight * tf.cast(decay, tf.float32) * (1.0 if self._auto is None else self._auto.value())

    def _spread(self) -> tf.Tensor:
        """The standard deviation of d. Its floor, for distances that are all alike, is relative to their mean."""
        return tf.cast(tf.maximum(tf.sqrt(self._moments.variance), 1e-3 * self._moments.mean), tf.float32)


def _make_sub_exploration(policy: Explorer, given: Mapping[str, Any] | None) -> Exploration:
    """`given` merges with the algorithm's own exploration, as it would at the top of `exploration_config`."""
    own = policy.config.options["exploration_config"].default
    if issubclass(exploration_class(own["type"]), RE3):
        own = own.get("sub_exploration") or {"type": "StochasticSampling"}
    config = merge_exploration({} if given is None else given, own, "exploration_config.sub_exploration")
    if issubclass(exploration_class(config["type"]), RE3):
        raise ConfigError("exploration_config.sub_exploration chooses RE3's actions, so it cannot be RE3.")
    return make_exploration(policy, config)


def _warn_if_overruled(beta_schedule: str | Schedule, beta: Schedule, rho: float) -> None:
    """Warns of settings that `beta_schedule` leaves unused. No error, as a preset or checkpoint may have set them."""
    is_named = isinstance(beta_schedule, str)
    if rho != _RHO and not (is_named and beta_schedule == "linear_decay"):
        warn_idle("exploration_config.rho", 'beta_schedule is not "linear_decay"')
    if not is_named and beta != _BETA:
        warn_idle("exploration_config.beta", "the values of beta_schedule are the weights")


class AutoWeight:
    """`beta="auto"`: the larger of the rewards' steady part, |mean| - std, and a small share of the largest reward.

    A reward that comes at every step, such as a cost of 1, teaches nothing until the goal is found, and a bonus must be
    as large to show beside it. A rare reward has no steady part. Nor has a centred one.

    Args:
        add_variable: Registers the statistics.
        name: Their prefix.
        units: Gives the (scale, offset) of the rewards at present.
    """

    def __init__(self, add_variable: AddVariable, name: str, units: Callable[[], tuple[tf.Tensor, tf.Tensor]]) -> None:
        self._moments = RunningMoments(add_variable, name, (), "learner")
        self._largest, self._units = add_variable(f"{name}/largest", 0.0, "learner"), units
        self.variables = [*self._moments.variables, self._largest]

    def observe(self, rewards: tf.Tensor, is_real: tf.Tensor) -> None:
        """Both are [rows]."""
        rewards = tf.cast(rewards, tf.float32) * self._units()[0]
        is_real &= tf.math.is_finite(rewards)
        self._moments.update(rewards, is_real)
        self._largest.assign(tf.maximum(self._largest, tf.reduce_max(tf.where(is_real, tf.abs(rewards), 0.0))))

    def value(self) -> tf.Tensor:
        steady = tf.cast(tf.abs(self._moments.mean) - tf.sqrt(self._moments.variance), tf.float32)
        scale, offset = self._units()
        weight = tf.maximum(steady, _SHARE_OF_LARGEST * self._largest) / scale
        # Before any reward, the largest counts as 1.
        return tf.where(self._largest > _ROUNDING * tf.abs(offset), weight, _SHARE_OF_LARGEST)

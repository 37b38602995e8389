"""`OffPolicyConfig`: the settings of learning from replay."""

import os
from fractions import Fraction
from typing import ClassVar, Literal

from tfrl import schedules
from tfrl.config import Config, option
from tfrl.datasets.dataset import Dataset, parse_data
from tfrl.errors import warn_idle
from tfrl.schedules import Schedule


class OffPolicyConfig(Config, soft_defaults=True):
    """The settings of learning from replay, which DQN, DDPG, TD3, SAC and FlashSAC share.

    Each step after `learning_starts` earns `training_intensity / train_batch_size` updates. That is exact: a fraction
    of an update carries over. The updates of a fragment run in one compiled call, and priorities change after it.

    With `n_step` above 1, each row carries its own discount, and never crosses an episode's end. `prioritized_replay`
    draws rows in proportion to (|TD error| + eps) ** alpha, and corrects for that with importance weights (Schaul
    et al. 2016, arXiv:1511.05952).
    """

    replays: ClassVar[bool] = True
    # Other defaults for when `model.use_lstm` or `hindsight` is on, or a loss is unmarked. Subclasses add to these.
    defaults_with: ClassVar[dict[str, dict[str, object]]] = {
        "use_lstm": {"train_batch_size": 512, "training_intensity": 128.0, "lr": 1e-3, "n_step": 3, "tau": 0.02},
        "hindsight": {"lr": 1e-3},
    }

    # Whether the default `rollout_fragment_length` is that of all environments together. Updates wait for a sample.
    shares_fragment: ClassVar[bool] = True

    rollout_fragment_length: int = option(
        32, "Steps of each environment in one sample. By default, 32 are shared out among them.", low=1
    )
    cut_last_sample: bool = option(
        False, "`learn` ends with a shorter sample rather than overshoot. It is on unless the fragment's length is set."
    )
    model: dict[str, object] = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu", "max_seq_len": 32}
    data: Dataset | os.PathLike[str] | str | dict[str, object] | None = option(
        None, "A `tfrl.Dataset`, or its path or table, for replay to start with.", parse=parse_data
    )
    replay_capacity: int = option(1_000_000, "Rows that replay holds. Unless it is set, it grows to fit `data`.", low=1)
    learning_starts: int = option(1000, "Steps sampled before the first update.", low=0)
    train_batch_size: int = option(256, "Rows in one update.", low=1)
    training_intensity: float | None = option(
        None, "Rows trained for each step sampled. None: train_batch_size, so one update a step.", above=0
    )
    n_step: int = option(1, "Rewards summed before a target bootstraps.", low=1)
    tau: float = option(0.005, "Share of the way that the target network moves.", above=0, high=1)
    target_network_update_freq: int = option(0, "Steps between the target's moves. 0: each update.", low=0)
    prioritized_replay: bool = option(False, "Draw rows by the size of their TD error.")
    prioritized_replay_alpha: float = option(0.6, "Exponent on priorities.", low=0)
    prioritized_replay_beta: Schedule | None = option(
        None, "Exponent on importance weights. None: from 0.4 to 1 over total_steps.", low=0, high=1
    )
    prioritized_replay_eps: float = option(1e-6, "Added to each priority.", above=0)
    hindsight: bool | Literal["future", "final"] | None = option(
        None, 'Relabel goals with ones that were reached later ("future", or true), or last ("final").'
    )
    hindsight_share: float | None = option(
        None, "Share of the rows drawn that get a new goal. None: 0.8.", low=0, high=1
    )
    burn_in: int | None = option(
        None,
        "Steps before each sequence that only refresh a recurrent model's state. None: model.max_seq_len // 4.",
        low=0,
    )
    min_sample_timesteps_per_reporting: int = option(1000, "Fewest steps in one `train()`.", low=0)
    min_time_s_per_reporting: float = option(0.0, "Fewest seconds in one `train()`.", low=0)

    def validate(self) -> None:
        super().validate()
        if self.hindsight_share is not None and not self.hindsight:
            warn_idle("hindsight_share", "hindsight is off")
        defaults = self.options["model"].default
        for name in ("vf_share_layers", "log_std_init"):
            if self.model[name] != defaults[name]:
                warn_idle(f"model.{name}", "the networks of Q-learning have no use for it")
        for name in ("prioritized_replay_alpha", "prioritized_replay_beta", "prioritized_replay_eps"):
            if not self.prioritized_replay and self[name] != self.options[name].default:
                warn_idle(name, "prioritized_replay is off")

    def conditional_defaults(self) -> dict[str, object]:
        defaults = super().conditional_defaults()
        if self.shares_fragment and not self.is_set("rollout_fragment_length"):
            steps, envs = self.fragment_shape
            defaults |= {"rollout_fragment_length": max(steps // envs, 1), "cut_last_sample": True}
        switches = {"use_lstm": self.model["use_lstm"], "hindsight": self.hindsight}
        switches["unmarked_loss"] = self.policy_class and not self.policy_class.has_marked_losses()
        for base in reversed(type(self).__mro__):
            for switch in filter(switches.get, switches):
                defaults |= vars(base).get("defaults_with", {}).get(switch, {})
        if "train_batch_size" in defaults and self.is_set("train_batch_size"):  # The two set the rate of updates.
            defaults.pop("training_intensity", None)
        return defaults

    def is_usual_batch(self, rows: int) -> bool:
        return rows % self.train_batch_size == 0

    @property
    def updates_per_step(self) -> Fraction:
        """Exact, so that a fraction of an update is carried over and never lost to rounding."""
        intensity = self.training_intensity or self.train_batch_size
        return Fraction(intensity).limit_denominator(10**6) / self.train_batch_size

    def beta_at(self, step: int) -> float:
        """Gives the exponent on the importance weights of prioritised replay.

        Args:
            step: The environment steps sampled so far.
        """
        beta = self.prioritized_replay_beta
        schedule = [[0, 0.4], [max(self.total_steps, 1), 1.0]] if beta is None else beta
        return schedules.number_at(schedule, step)

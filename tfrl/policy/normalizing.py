"""Which normalisers a policy gets, from its config and from the marks on its model and its losses."""

import tensorflow as tf

from tfrl.codec.codec import Codec
from tfrl.codec.features import Feature
from tfrl.codec.normalizers import ObservationNormalizer, RewardCentering, RewardNormalizer
from tfrl.config.base import Config
from tfrl.data.sample_batch import GLOBAL_STATES
from tfrl.errors import warn_idle
from tfrl.graph.variables import Variables
from tfrl.marker import is_marked, unmark
from tfrl.policy.hooks import Hooks
from tfrl.replay.goals import ACHIEVED, DESIRED


def add_normalizers(codec: Codec, config: Config, model: object, hooks: Hooks, variables: Variables) -> None:
    """Gives `codec` its normalisers, and registers their statistics in `variables`."""
    codec.is_legacy = bool(config.get("legacy_normalizers"))

    def add(name: str, value: object, scope: str) -> tf.Variable:
        codec.statistics.append(variables.add(name, value, scope))
        return codec.statistics[-1]

    def for_observations(of: Codec, column: str) -> ObservationNormalizer:
        def is_wanted(feature: Feature) -> bool:
            return feature.is_normalizable and not (wanted == "auto" and feature.is_scaled_image)

        return ObservationNormalizer(of.features, is_wanted, add, column, codec.is_legacy)

    wanted = config.get("normalize_observations")
    if wanted is True or (wanted and is_marked(model)):
        normalizer = for_observations(codec, "obs")
        if config.get("hindsight"):  # Real goals may hardly vary, and relabelled ones do.
            normalizer.pool(ACHIEVED, DESIRED)
        if (state := codec.state_codec) is not None:
            state.obs_normalizer = for_observations(state, GLOBAL_STATES["obs"])
            normalizer.followers.append(state.obs_normalizer)
        if wanted is True and not normalizer.moments:
            warn_idle("normalize_observations", "it applies to Box observations, and bytes of images are only scaled")
        codec.obs_normalizer = normalizer if codec.statistics else None
    elif is_marked(model):
        unmark(model)

    if config.get("normalize_rewards") is True:
        codec.reward_normalizer = RewardNormalizer(config.gamma, add, codec.is_legacy)
    elif config.get("normalize_rewards") and hooks.takes_centered_rewards:
        codec.reward_normalizer = RewardCentering(config.gamma, add)
    if codec.statistics and not codec.is_legacy:
        codec.has_experience = variables.add("has_experience", False, "learner")

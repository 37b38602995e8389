"""Brings an older checkpoint's manifest up to date, so that the run goes on as it was saved.

A manifest holds every setting that existed when it was written. A later one gets the value that changes nothing.
"""

from collections.abc import Callable

from tfrl.storage.state import Json


def _before_units(fields: Json) -> Json:
    """Releases 0.1.0 and 0.2.0."""
    fields = fields | {"separate_critic_clip": False}
    if fields.get("normalize_observations") or fields.get("normalize_rewards"):
        fields["legacy_normalizers"] = True
    if fields.get("action_mask_from_info", False) is None:
        fields["action_mask_from_info"] = False
    if isinstance(fields.get("model"), dict) and "fcnet_hiddens" in fields["model"]:  # A bandit has no such model.
        fields["model"] = {"legacy_images": True} | fields["model"]
    if "smooth_target_policy" in fields:
        fields["saturation_penalty"] = 0.0
    if isinstance(exploration := fields.get("exploration_config"), dict):
        fields["exploration_config"] = _with_old_noise(exploration)
    return fields


def _with_old_noise(exploration: Json) -> Json:
    """Saved settings merge into the defaults, and TD3's now name a deviation."""
    if isinstance(inner := exploration.get("sub_exploration"), dict):
        return exploration | {"sub_exploration": _with_old_noise(inner)}
    return {"stddev": 0.1} | exploration if exploration.get("type") == "GaussianNoise" else exploration


# Each takes the config fields of one revision to those of the next.
_STEPS: tuple[Callable[[Json], Json], ...] = (_before_units,)
REVISION = len(_STEPS)


def migrated(manifest: Json) -> Json:
    """The manifest of a policy or an algorithm, as this release would have written it."""
    for step in _STEPS[manifest.get("revision", 0) :]:
        manifest = manifest | {"config": step(manifest["config"])}
        if "policies" in manifest:
            manifest["policies"] = [own | {"config": step(own["config"])} for own in manifest["policies"]]
    return manifest

"""Brings an older checkpoint's manifest up to date, so that the run goes on as it was saved.

A manifest holds every setting that existed when it was written. A later one gets the value that changes nothing.
"""

from collections.abc import Callable, Mapping

from tfrl.storage.state import Json

# Release 0.1.0 did not record whether a config class was its own. These were; a later namesake is not meant.
_FIRST_CONFIGS = {f"{name}Config" for name in "VPG PPO DQN DDPG TD3 SAC ApexDQN ApexDDPG LinUCB LinTS".split()}  # noqa: SIM905
# The arrays that a trainer saved, by a counter that it saved with them: (their prefix, their kind).
_OLD_ARRAYS = {
    "updates_owed": ("replay", "large"),
    "num_waiting": ("waiting", "dict"),
    "data_digest": ("draws", "dict"),
}


def _from_revision_0(manifest: Json) -> Json:
    """Releases 0.1.0 and 0.2.0 kept each policy's counters in its own manifest, and arrays by their names alone."""
    manifest = _with_old_settings(manifest)
    if "algorithm" not in manifest:
        return manifest
    if "policies" not in manifest:
        counters, places = _trainer_state(manifest, [])
        counters["collector"]["runners"] = [{"default_policy": own} for own in counters.get("runners", ())]
        return manifest | {"counters": counters, "array_places": places}
    states = [_trainer_state(own, ["policies", index]) for index, own in enumerate(manifest["policies"])]
    by_policy = [{"id": own["id"]} | state for own, (state, _) in zip(manifest["policies"], states, strict=True)]
    return manifest | {
        "policies": [_with_old_settings(own) for own in manifest["policies"]],
        "counters": manifest["counters"] | {"policies": by_policy},
        "array_places": [place for _, places in states for place in places],
    }


def _trainer_state(manifest: Json, path: list[str | int]) -> tuple[Json, list[Json]]:
    counters = {"longest_sum": manifest["config"].get("n_step", 1)} | manifest.get("counters", {})
    arrays = [("policy", "dict"), *(place for counter, place in _OLD_ARRAYS.items() if counter in counters)]
    counters["collector"] = dict(counters)  # Its keys stood among the trainer's.
    return counters, [{"path": [*path, name], "kind": kind} for name, kind in arrays]


def _with_old_settings(manifest: Json) -> Json:
    fields = manifest["config"] | {"separate_critic_clip": False}
    if fields.get("normalize_observations") or fields.get("normalize_rewards"):
        fields["legacy_normalizers"] = True
    if fields.get("action_mask_from_info", False) is None:
        fields["action_mask_from_info"] = False
    if fields.get("clip_rewards", False) is None and manifest["observation_space"].get("dtype") == "uint8":
        fields["clip_rewards"] = False  # It may be an Atari game that was not known for one, such as "Breakout-v4".
    if isinstance(fields.get("model"), dict) and "fcnet_hiddens" in fields["model"]:  # A bandit has no such model.
        fields["model"] = {"legacy_images": True} | fields["model"]
    if "smooth_target_policy" in fields:
        fields["saturation_penalty"] = 0.0
    if "vtrace_clip_rho_threshold" in fields:
        fields["clip_around"] = "learner"
    if "expectile" in fields:
        fields = {"advantage_baseline": "value", "critic_shrinkage": 0.0} | fields
    if {"temperature", "dueling", "held_out_fraction"} <= fields.keys():
        fields = {"critic_shrinkage": 0.0} | fields
    if isinstance(exploration := fields.get("exploration_config"), dict):
        fields["exploration_config"] = _with_old_noise(exploration)
    return {"config_built_in": manifest["config_class"] in _FIRST_CONFIGS} | manifest | {"config": fields}


def _with_old_noise(exploration: Json) -> Json:
    """Saved settings merge into the defaults, and TD3's now name a deviation."""
    if isinstance(inner := exploration.get("sub_exploration"), dict):
        return exploration | {"sub_exploration": _with_old_noise(inner)}
    return {"stddev": 0.1} | exploration if exploration.get("type") == "GaussianNoise" else exploration


def _from_revision_1(manifest: Json) -> Json:
    """An offline policy's network spanned the whole bounds of its actions."""
    is_offline = "held_out_fraction" in manifest["config"]
    return manifest | {"config": {"action_range": None} | manifest["config"]} if is_offline else manifest


# Each takes a manifest of one revision to the next.
_STEPS: tuple[Callable[[Json], Json], ...] = (_from_revision_0, _from_revision_1)
REVISION = len(_STEPS)


def migrated(manifest: Json) -> Json:
    """The manifest of a policy or an algorithm, as this release would have written it."""
    for step in _STEPS[manifest.get("revision", 0) :]:
        manifest = step(manifest)
    return manifest


def old_layer_names(attributes: Mapping[str, object], config: Mapping[str, object]) -> Json:
    """Further attributes for a built-in model that is read from a `.keras` file, which finds layers by those names."""
    renamed = {"hidden_stack": "dense", "recurrent_memory": "memory", "recurrent_memories": "memories"}
    names = () if config.get("revision") else renamed.keys() & attributes.keys()
    return {f"_{__package__}_{renamed[name]}": attributes[name] for name in names}

"""From a checkpoint back to a policy or an algorithm."""

import contextlib
from collections.abc import Iterable, Mapping

import keras
import numpy as np

from tfrl import manifests, migrations, resuming, spaces
from tfrl.config import Config
from tfrl.config.options import same_setting
from tfrl.config.sections import DEFAULT_ID
from tfrl.datasets.validation import Spaces
from tfrl.envs.tasks import class_change
from tfrl.errors import CheckpointError, reopening, suggest
from tfrl.nests import Nest
from tfrl.policy import probes, saving
from tfrl.policy.policy import Policy
from tfrl.policy.saving import FEATURES, PROBES
from tfrl.storage import checkpoint
from tfrl.storage.archive import Archive
from tfrl.storage.paths import PathLike
from tfrl.storage.state import Json
from tfrl.training import saved_callbacks, scores
from tfrl.training.algorithm import Algorithm
from tfrl.training.apex import ApexAlgorithm
from tfrl.training.callbacks import Callback
from tfrl.training.multi_agent import STREAMS
from tfrl.training.off_policy import ReplayTrainer
from tfrl.training.policy_specs import SAVED_DEFAULTS, SHARED, SPACES, own_settings
from tfrl.training.trainer import keeping_spaces

_OF_ONE_SITTING = {"env", "env_config", "data", "log_dir", "checkpoint_every", "compile", "total_steps"}


def load_policy(
    path: PathLike,
    *,
    policy_class: type[Policy] | None = None,
    seed: int | None = None,
    features: keras.Layer | None = None,
    policy_id: str | None = None,
    verify: bool = True,
) -> Policy:
    """Loads the policy alone from any checkpoint, or from what `policy.save` wrote.

    It needs no environment and no Ray, and does not read replay.

    Args:
        path: The checkpoint's folder.
        policy_class: The policy's class, if it is your own.
        seed: Seeds its random actions. None: each load explores differently, as a server's replicas should.
        features: For a bandit whose `model["features"]` was a Keras model: that model, or one built like it.
        policy_id: Picks one of several policies.
        verify: Whether to refuse a policy that does not give the outputs that the saved one gave.

    Returns:
        The policy, with its weights, normalisers and optimizers.

    Raises:
        CheckpointError: If the checkpoint is damaged or newer than this tfrl, if it needs an argument that was not
            given, or if it fails `verify`.

    Example:
        ```python
        tfrl.PPO("CartPole-v1").save("checkpoint")
        policy = tfrl.load_policy("checkpoint")
        actions, _, _ = policy.compute_actions([[0.0, 0.1, 0.0, -0.1]], explore=False)
        ```
    """
    with checkpoint.opened(path) as (manifest, archive):
        manifests.check_form(manifest, path)
        manifest = migrations.migrated(manifest)
        members = _members(manifest, archive)
        if policy_id is None and len(members) > 1:
            raise CheckpointError(f"{path} holds several policies. Pick one of {list(members)} with policy_id=.")
        if policy_id not in (None, *members):
            raise CheckpointError(f"{path} holds no policy {policy_id!r}. {suggest(policy_id, members)}")
        policy_id = policy_id or next(iter(members))
        saved_probes = _probes(archive, list(members).index(policy_id)) if verify else {}
        manifest, archive = members[policy_id]
        state = _arrays(archive, "policy")
    manifest = manifests.with_features(manifest, features, path)
    if seed is not None:
        manifest["config"] = manifest["config"] | {"seed": seed}
    with reopening(), manifests.as_it_was_made(manifest):
        policy = manifests.saved_policy(
            manifest, policy_class or manifests.policy_class_of(manifest, None, path), state
        )
    if seed is not None:
        state |= {name: value for name, value in policy.get_state().items() if name in STREAMS}
    policy.set_state(state)
    _verify([policy], saved_probes, path)
    if seed is None:
        policy.parts.draw_apart()
    return policy


def _probes(archive: Archive, index: int) -> dict[str, np.ndarray]:
    return _arrays(archive, f"{PROBES}/{index}")


def _verify(policies: list[Policy], saved: Mapping[str, np.ndarray], path: PathLike) -> None:
    """Raises unless one of `policies` gives the saved outputs."""
    found = probes.mismatch(policies[0].parts, saved)
    if found and all(probes.mismatch(other.parts, saved) for other in policies[1:]):
        raise CheckpointError(
            f"The policy from {path} is not the one that was saved. {found}. The likely cause is a number or a table "
            "that make_model or a hook computes anew, or a change to that code. Make it as it was; to have it saved "
            "from now on, keep it in a weight (add_weight). If the change is meant, pass verify=False (--no-verify)."
        )


def _members(manifest: Json, archive: Archive) -> dict[str, tuple[Json, Archive]]:
    """Each policy's part of a checkpoint, by its id."""
    if "policies" not in manifest:
        return {DEFAULT_ID: (manifest, archive)}
    return {own["id"]: (own, archive.under(f"policies/{index}")) for index, own in enumerate(manifest["policies"])}


def load(
    path: PathLike,
    env: object = None,
    *,
    policy_class: type[Policy] | None = None,
    callbacks: Callback | Iterable[Callback] | None = None,
    keep_replay: bool | None = None,
    verify: bool = True,
    **overrides: Nest,
) -> Algorithm:
    """Resumes an algorithm from its checkpoint.

    The run goes on bit for bit as it would have, had its environments been reset at that step. A checkpoint holds no
    code, so pass your own environment, policy class and callbacks again, and define your own algorithm or exploration
    class before you load. `ray_address` must be given again too.

    Args:
        path: The checkpoint's folder.
        env: The environment. It is needed unless the run had an id. An object or a callable is taken to be the same
            task as before, unless both are classes and their names differ. A callable that can take the saved
            `env_config` gets it, and another id does not. Other spaces are refused.
        policy_class: The policy's class, if it is your own.
        callbacks: Those of your own that the run's config had. Built-in ones return unasked, unless this is empty.
        keep_replay: Whether replay keeps its rows. None: it does, and a change of task or reward is refused. True
            says that the rows still hold after such a change. False goes on with an empty replay.
        verify: Whether to refuse a policy that does not give the outputs that the saved one gave.
        **overrides: Settings to change. They take effect from the next step, and schedules are read at the saved step.

    Returns:
        An algorithm of the saved class.

    Raises:
        CheckpointError: If the checkpoint is damaged or newer than this tfrl, if it needs an argument that was not
            given, or if it fails `verify`.

    Example:
        ```python
        tfrl.PPO("CartPole-v1").learn(1_000).save("checkpoint")
        tfrl.load("checkpoint", lr=1e-4).learn(1_000)
        ```
    """
    if env is not None:
        overrides["env"] = env
    with checkpoint.opened(path) as (manifest, archive), reopening(overrides):
        manifests.check_form(manifest, path)
        manifest = migrations.migrated(manifest)
        if manifests.MODEL_FEATURES in manifest["unsaved_fields"]:
            manifest = manifests.with_features(
                manifest, overrides.pop(FEATURES, overrides.get("model", {}).get(FEATURES)), path
            )
        given = None if callbacks is None else [*callbacks] if isinstance(callbacks, Iterable) else [callbacks]
        with manifests.as_it_was_made(manifest), contextlib.ExitStack() as on_failure:
            algorithm = on_failure.enter_context(_rebuilt(manifest, archive, policy_class, given, overrides, path))
            _restore(algorithm, manifest, archive, overrides, path, keep_replay, verify)
            on_failure.pop_all()
    return algorithm


def restore(algorithm: Algorithm, path: PathLike) -> None:
    """Resumes an algorithm that was made as the one in `path` was, but for the fields that it was given."""
    policy, config = algorithm.policy, algorithm.policy.config
    with checkpoint.opened(path) as (manifest, archive):
        manifest = manifests.checked_for(policy, manifest, path)
        saved, now = manifest["config"], saving.described(type(policy), config, policy.parts)["config"]
        changed = {name for name in now.keys() & saved.keys() - {"seed"} if not same_setting(now[name], saved[name])}
        if (kind := saved["exploration_config"]["type"]) != now["exploration_config"]["type"]:
            raise CheckpointError(f"The decisions beside {path} have explored by {kind}, so that cannot change.")
        # Nobody asked for these to change: an argument was forgotten, or this release has another default.
        for name in sorted(name for name in changed - _OF_ONE_SITTING if not config.is_set(name)):
            raise CheckpointError(
                f"{path} was saved with {name}={saved[name]!r}, and this {type(policy).__name__} has {now[name]!r} by "
                f"default. Give it {name}=, or make it with tfrl.load."
            )
        features = config.model.get(FEATURES) if manifests.MODEL_FEATURES in manifest["unsaved_fields"] else None
        manifest = manifests.with_features(manifest, features, path)
        if changed := set(filter(config.is_set, changed)):
            changed |= set(manifest["unsaved_fields"]) - {"data"}
        with reopening(changed):
            _restore(algorithm, manifest, archive, {name: config[name] for name in changed}, path, True, True, False)


def restore_policy(policy: Policy, path: PathLike) -> None:
    """Gives a policy the state of the one in `path`."""
    with checkpoint.opened(path) as (manifest, archive):
        manifests.checked_for(policy, manifest, path)
        policy.set_state(_arrays(archive, "policy"))


def _rebuilt(
    manifest: Json,
    archive: Archive,
    policy_class: type[Policy] | None,
    callbacks: list[Callback] | None,
    overrides: Json,
    path: PathLike,
) -> Algorithm:
    """A new algorithm under the saved config."""
    if "algorithm" not in manifest:
        raise CheckpointError(f"{path} holds only a policy. Read it with tfrl.load_policy.")
    algorithm_class = manifests.algorithm_class_of(manifest["algorithm"], path)
    policy_class = policy_class or manifests.policy_class_of(manifest, algorithm_class.policy_class, path)
    config = algorithm_class.get_default_config().training(policy_class=policy_class)
    fields = manifests.saved_fields(manifest, overrides, path)
    if issubclass(algorithm_class.trainer_class, ReplayTrainer):
        fields.pop("data", None)  # Its rows are in the saved replay.
    config.with_saved_fields(fields).with_callbacks(
        saved_callbacks.restored(manifest.get("callbacks", {}), callbacks, path)
    )
    more = {"policies": _first_policies(config, manifest, overrides, path)} if "policies" in manifest else {}
    saved = Spaces(*(spaces.from_json(manifest[name]) for name in Spaces._fields))
    if overrides.get("env", fields.get("env")) is None:  # Nothing else will give it spaces.
        saved = Spaces(*policy_class.saved_spaces(*saved, _arrays(archive, "policy")))
    with keeping_spaces(saved):
        return algorithm_class(config=config, **overrides | more)


def _restore(
    algorithm: Algorithm,
    manifest: Json,
    archive: Archive,
    overrides: Json,
    path: PathLike,
    keep_replay: bool | None,
    verify: bool,
    is_new: bool = True,
) -> None:
    """Gives an algorithm the saved state, made fit for its config. Unless it `is_new`, it may have learned already."""
    if algorithm.config.policies and "policies" not in manifest:
        raise CheckpointError(f"{path} was saved with one agent, but the environment has several.")
    _add_later_policies(algorithm, manifest, overrides, path)
    state = archive.joined(manifest["counters"], manifest["array_places"])
    runner = 0 if isinstance(algorithm, ApexAlgorithm) else None  # Who postprocesses the rows.
    env_classes, candidates = class_change(manifest, algorithm.config), []
    for own, own_state in zip(
        manifest.get("policies", [manifest]), state["policies"] if "policies" in manifest else [state], strict=True
    ):
        policy, saved = algorithm.policies[own.get("id", DEFAULT_ID)], own_state["policy"]
        _fit_spaces(policy, own, saved, path)
        candidates.append([policy])
        if keep_replay is False:
            resuming.drop_replay(own_state)
        has_other_env = env_classes or own["config"].get("env") not in (None, policy.config.env)
        if has_other_env or overrides.keys() - {"env", "policy_mapping_fn"}:
            before = manifests.saved_policy(own, type(policy), saved, overrides)
            after = policy if is_new else type(policy)(before.observation_space, before.action_space, policy.config)
            changes = resuming.Changes(before.config, after.config, env_classes)
            resuming.fit_state(own_state, before, after, changes, runner, bool(keep_replay))
            if verify and before.config.seed == policy.config.seed:  # Any other may be meant to change the outputs.
                before.set_state(saved)
                candidates[-1].append(before)
    is_other_task = scores.is_other_task(manifest, algorithm.config)
    if is_other_task:
        state["callbacks"] = saved_callbacks.for_other_task(state.get("callbacks", {}))
    algorithm.set_state(state)
    if is_other_task:
        scores.forget(algorithm)
    for index, policies in enumerate(candidates if verify else ()):
        _verify(policies, _probes(archive, index), path)


def _fit_spaces(policy: Policy, manifest: Json, state: Mapping[str, np.ndarray], path: PathLike) -> None:
    policy.grow_to(spaces.from_json(manifest["action_space"]), state)
    for name in SPACES:
        if not spaces.same(saved_space := spaces.from_json(manifest[name]), getattr(policy, name)):
            raise CheckpointError(
                f"The environment's {name} is {getattr(policy, name)}, but {path} was saved with {saved_space}."
            )


def _first_policies(config: Config, manifest: Json, overrides: Json, path: PathLike) -> Json:
    """Their own settings. With their spaces in them, no mapping need be asked for an agent."""
    given = own_settings(config.copy().set_fields({"policies": overrides.get("policies", config["policies"])}))
    saved = {own["id"]: own for own in manifest["policies"] if own["added"] is None}
    if given.keys() != saved.keys():
        raise CheckpointError(f"{path} began with the policies {list(saved)}, not {list(given)}. Use add_policy.")
    for name, own in saved.items():
        if own["policy"] != manifest["policy"] and "policy_class" not in given[name]:
            given[name]["policy_class"] = manifests.member_class_of(own, [], path)
    chosen = manifest["config"].get("policies", given)
    return {name: _implied(own, manifest, {*overrides, *chosen[name]}) | given[name] for name, own in saved.items()}


def _implied(own: Json, manifest: Json, chosen: set[str]) -> Json:
    """A policy's spaces, and the defaults that its class or its settings gave it. The run's fields would hide those."""
    fields, shared = own["config"], manifest["config"]
    apart = [
        key for key in fields.keys() - {*chosen, *SHARED, "seed"} if _plain(fields[key]) != _plain(shared.get(key))
    ]
    return {SAVED_DEFAULTS: {key: fields[key] for key in apart}} | {key: own[key] for key in SPACES}


def _plain(value: object) -> object:
    return {**value, "state_space": None} if isinstance(value, dict) else value


def _add_later_policies(algorithm: Algorithm, manifest: Json, overrides: Json, path: PathLike) -> None:
    """Adds those that `add_policy` gave the saved run."""
    for own in manifest.get("policies", ()):
        if (added := own["added"]) is not None:
            if lost := set(added["own"]) & set(own["unsaved_fields"]):
                raise CheckpointError(
                    f"{path} cannot give {own['id']!r} back the Python object that was its {min(lost)}."
                )
            settings = {key: own["config"][key] for key in added["own"] if key in own["config"]}
            settings |= _implied(own, manifest, {*overrides, *settings})
            settings["policy_class"] = manifests.member_class_of(own, algorithm.policies.values(), path)
            Algorithm.add_policy(algorithm, own["id"], copy_of=added["copy_of"], train=added["train"], **settings)


def _arrays(archive: Archive, prefix: str) -> dict[str, np.ndarray]:
    part = archive.under(prefix)
    return {name: part.whole(name) for name in part.names}

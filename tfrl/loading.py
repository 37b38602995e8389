"""From a checkpoint back to a policy or an algorithm. Names in it are looked up, never imported."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

import keras
import numpy as np

from tfrl import migrations, registry, resuming, spaces
from tfrl.config import Config
from tfrl.config.options import same_setting
from tfrl.config.sections import DEFAULT_ID, check_id
from tfrl.datasets.validation import Spaces
from tfrl.envs.ids import PETTINGZOO_PACKAGES, is_id, shares_env_config
from tfrl.envs.making import fixed_num_envs, takes_settings
from tfrl.errors import CheckpointError, reopening, suggest
from tfrl.models.layer_state import KerasSettings, made_as
from tfrl.nests import Nest
from tfrl.policy import probes, saving
from tfrl.policy.policy import Policy
from tfrl.policy.saving import FEATURES, PROBES
from tfrl.storage import checkpoint
from tfrl.storage.archive import Archive
from tfrl.storage.paths import PathLike
from tfrl.storage.state import Json
from tfrl.training import scores
from tfrl.training.algorithm import Algorithm
from tfrl.training.apex import ApexAlgorithm
from tfrl.training.callbacks import Callback, restored
from tfrl.training.multi_agent import STREAMS
from tfrl.training.off_policy import ReplayTrainer
from tfrl.training.policy_specs import SAVED_DEFAULTS, SHARED, SPACES, own_settings
from tfrl.training.trainer import keeping_spaces

_VERSIONED, _GAME_MAKERS = re.compile(r"[\w.]+_v\d+"), ("env", "parallel_env", "raw_env")
_FEATURES = f"model.{FEATURES}"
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
        _check_form(manifest, path)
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
    manifest = _with_features(manifest, features, path)
    if seed is not None:
        manifest["config"] = manifest["config"] | {"seed": seed}
    with reopening(), _as_it_was_made(manifest):
        policy = _saved_policy(manifest, policy_class or _policy_class(manifest, None, path), state)
    if seed is not None:
        state |= {name: value for name, value in policy.get_state().items() if name in STREAMS}
    policy.set_state(state)
    _verify([policy], saved_probes, path)
    if seed is None:
        policy.parts.draw_apart()
    return policy


def _keras_settings(manifest: Json) -> KerasSettings:
    return KerasSettings.current()._replace(**manifest.get("keras", {}))


@contextlib.contextmanager
def _as_it_was_made(manifest: Json) -> Iterator[None]:
    with _keras_settings(manifest).applied(), made_as(str(manifest.get("trainable", ""))):
        yield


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


def _with_features(manifest: Json, features: object, path: PathLike) -> Json:
    """The manifest as if it had held a bandit's Keras model."""
    if _FEATURES not in manifest["unsaved_fields"]:
        if features is not None:
            raise CheckpointError(f"{path} was not saved with a Keras model as its features, so it takes no features=.")
        return manifest
    if not isinstance(features, keras.Layer):
        raise CheckpointError(
            f"{path} was saved with a Keras model as its features, and a checkpoint has no code. "
            "Pass that model, or one built like it, as features=. Its weights are in the checkpoint."
        )
    config = manifest["config"] | {"model": manifest["config"]["model"] | {FEATURES: features}}
    return manifest | {"config": config, "unsaved_fields": [n for n in manifest["unsaved_fields"] if n != _FEATURES]}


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
            task as before, and a callable that can take the saved `env_config` gets it. Another id does not. Other
            spaces are refused.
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
        _check_form(manifest, path)
        manifest = migrations.migrated(manifest)
        if _FEATURES in manifest["unsaved_fields"]:
            manifest = _with_features(manifest, overrides.pop(FEATURES, overrides.get("model", {}).get(FEATURES)), path)
        given = None if callbacks is None else [*callbacks] if isinstance(callbacks, Iterable) else [callbacks]
        with _as_it_was_made(manifest), contextlib.ExitStack() as on_failure:
            algorithm = on_failure.enter_context(_rebuilt(manifest, archive, policy_class, given, overrides, path))
            _restore(algorithm, manifest, archive, overrides, path, keep_replay, verify)
            on_failure.pop_all()
    return algorithm


def restore(algorithm: Algorithm, path: PathLike) -> None:
    """Resumes an algorithm that was made as the one in `path` was, but for the fields that it was given."""
    policy, config = algorithm.policy, algorithm.policy.config
    with checkpoint.opened(path) as (manifest, archive):
        manifest = _checked_for(policy, manifest, path)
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
        features = config.model.get(FEATURES) if _FEATURES in manifest["unsaved_fields"] else None
        manifest = _with_features(manifest, features, path)
        if changed := set(filter(config.is_set, changed)):
            changed |= set(manifest["unsaved_fields"]) - {"data"}
        with reopening(changed):
            _restore(algorithm, manifest, archive, {name: config[name] for name in changed}, path, True, True, False)


def restore_policy(policy: Policy, path: PathLike) -> None:
    """Gives a policy the state of the one in `path`."""
    with checkpoint.opened(path) as (manifest, archive):
        _checked_for(policy, manifest, path)
        policy.set_state(_arrays(archive, "policy"))


def _checked_for(policy: Policy, manifest: Json, path: PathLike) -> Json:
    """The manifest of a run whose one policy is of this one's class, brought up to date."""
    _check_form(manifest, path)
    name, saved = type(policy).__name__, manifest["policy"]["name"]
    if "algorithm" not in manifest or "policies" in manifest or saved != name:
        raise CheckpointError(f"{path} is not the checkpoint of a run with one {name}: it has a {saved}.")
    return migrations.migrated(manifest)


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
    algorithm_class = _algorithm_class(manifest["algorithm"], path)
    policy_class = policy_class or _policy_class(manifest, algorithm_class.policy_class, path)
    config = algorithm_class.get_default_config().training(policy_class=policy_class)
    fields = _saved_fields(manifest, overrides, path)
    if issubclass(algorithm_class.trainer_class, ReplayTrainer):
        fields.pop("data", None)  # Its rows are in the saved replay.
    config.with_saved_fields(fields).with_callbacks(restored(manifest.get("callbacks", {}), callbacks, path))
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
    candidates = []
    for own, own_state in zip(
        manifest.get("policies", [manifest]), state["policies"] if "policies" in manifest else [state], strict=True
    ):
        policy, saved = algorithm.policies[own.get("id", DEFAULT_ID)], own_state["policy"]
        _fit_spaces(policy, own, saved, path)
        candidates.append([policy])
        if keep_replay is False:
            resuming.drop_replay(own_state)
        if overrides.keys() - {"env", "policy_mapping_fn"} or own["config"].get("env") not in (None, policy.config.env):
            before = _saved_policy(own, type(policy), saved, overrides)
            after = policy if is_new else type(policy)(before.observation_space, before.action_space, policy.config)
            resuming.fit_state(own_state, before, after, runner, bool(keep_replay))
            if verify and before.config.seed == policy.config.seed:  # Any other may be meant to change the outputs.
                before.set_state(saved)
                candidates[-1].append(before)
    is_other_task = scores.is_other_task(manifest["config"], algorithm.config)
    for name, own_state in state.get("callbacks", {}).items() if is_other_task else ():
        if name.startswith("EarlyStopping "):
            own_state["watched"] = []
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
            given[name]["policy_class"] = _own_class(own, [], path)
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
            settings["policy_class"] = _own_class(own, algorithm.policies.values(), path)
            Algorithm.add_policy(algorithm, own["id"], copy_of=added["copy_of"], train=added["train"], **settings)


def _own_class(manifest: Json, others: Iterable[Policy], path: PathLike) -> type[Policy]:
    """That of one among several policies."""
    name, module = manifest["policy"]["name"], manifest["policy"].get("module")
    known = (type(policy) for policy in others if not registry.is_built_in(type(policy)))
    usual = next((each for each in known if each.__name__ == name), registry.users_own(name, Policy, module))
    if usual is None and not manifest["policy"]["built_in"]:
        raise CheckpointError(
            f"{path} holds a policy of your own, {name!r}. Define or import that class before loading."
        )
    return _policy_class(manifest, usual, path)


def _arrays(archive: Archive, prefix: str) -> dict[str, np.ndarray]:
    part = archive.under(prefix)
    return {name: part.whole(name) for name in part.names}


def _check_form(manifest: Json, path: PathLike) -> None:
    """Raises unless a manifest's parts have the form that the code here takes for granted."""
    try:
        for name in ("observation_space", "action_space"):
            spaces.from_json(manifest[name])
        names = [manifest["arrays"]["file"], manifest["arrays"]["sha256"], *manifest["unsaved_fields"]]
        for part in ("policy", "algorithm") if "algorithm" in manifest else ("policy",):
            names += [manifest[part]["name"], str(manifest[part]["built_in"])]
        range(manifest.get("revision", 0))
        names += _keras_settings(manifest)
        names += [each["name"] for group in manifest.get("callbacks", {}).values() for each in group]
        names += [manifest["config_class"], *(place["kind"] for place in manifest.get("array_places", ()))]
        if "algorithm" in manifest:
            int(manifest["counters"]["env_steps"])
        for own in manifest.get("policies", ()):
            _check_form(own | {"arrays": manifest["arrays"]}, path)
            check_id(own["id"], "a policy's id")
            names += [] if own["added"] is None else [*own["added"]["own"], str(own["added"]["train"])]
        if not all(isinstance(name, str) for name in [*names, *manifest["config"].keys()]):
            raise TypeError("a name is not text")
        if manifest.get("config_built_in") and registry.built_in(manifest["config_class"], Config) is None:
            raise ValueError("config_class names no config")
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The checkpoint {path} is damaged: its manifest makes no sense ({error!r}).") from None


def _saved_fields(manifest: Json, overrides: Json, path: PathLike) -> Json:
    fields = dict(manifest["config"])
    fields.pop("ray_address", None)  # A checkpoint must not choose where this process connects.
    for name in manifest["unsaved_fields"]:
        if name not in overrides:
            raise CheckpointError(f"{path} was saved with a Python object as its {name}. Pass {name}= to load it.")
    if "env" in overrides:
        if fixed_num_envs(overrides["env"]) is not None:
            fields.pop("num_envs", None)
            fields["gym_env_vectorize_mode"] = "sync"
        own, given = fields.get("env"), overrides["env"]
        # In place of a name, a function that takes no settings has its own.
        has_its_own = own is not None and callable(given) and not takes_settings(given, fields.get("env_config", {}))
        if has_its_own or not shares_env_config(own, given):
            fields.pop("env_config", None)
    elif fields["env"] is not None:
        check_saved_env(fields["env"], path)
    return fields


def check_saved_env(env_id: str, path: PathLike) -> None:
    """The name "module:Name" imports a module, and may call a function. A checkpoint must be able to do neither."""
    module, _, name = env_id.rpartition(":")
    if module.partition(".")[0] in PETTINGZOO_PACKAGES and _VERSIONED.fullmatch(module) and name in _GAME_MAKERS:
        return
    if module not in ("", "ale_py", "minigrid", *sys.modules) or not is_id(env_id):
        raise CheckpointError(
            f"{path} was trained on {env_id!r}. Loading imports nothing that a checkpoint names, and calls nothing: "
            f"if you trust {module!r}, pass env={env_id!r}."
        )


def _saved_policy(
    manifest: Json,
    policy_class: type[Policy],
    state: Mapping[str, np.ndarray],
    given: Mapping[str, object] = {},
) -> Policy:
    """A new policy under the saved config. `given` stands in for what the checkpoint could not hold."""
    config, name = policy_class.get_default_config(), manifest["config_class"]
    if type(config).__name__ != name and manifest["config_built_in"] and name != "Config":
        config = (registry.built_in(name, Config) or Config)()
    config.training(policy_class=policy_class).with_saved_fields(manifest["config"])
    config.with_saved_fields({name: given[name] for name in manifest["unsaved_fields"] if name in given})
    observation_space, action_space = (
        spaces.from_json(manifest[f"{name}_space"]) for name in ("observation", "action")
    )
    return policy_class(*policy_class.saved_spaces(observation_space, action_space, state), config)


def _algorithm_class(saved: Json, path: PathLike) -> type[Algorithm]:
    name = saved["name"]
    found = registry.built_in(name, Algorithm) if saved["built_in"] else None
    if found := found or registry.users_own(name, Algorithm, saved.get("module")):
        return found
    whose = "an algorithm of your own" if not saved["built_in"] else "the algorithm"
    raise CheckpointError(f"{path} was saved by {whose}, {name!r}. Define or import that class before loading.")


def _policy_class(manifest: Json, usual: type[Policy] | None, path: PathLike) -> type[Policy]:
    """`usual` is that of the checkpoint's algorithm. A built-in class never stands in for a user's namesake."""
    saved = manifest["policy"]
    if saved["built_in"] and (found := registry.built_in(saved["name"], Policy)):
        return found
    if usual is not None and usual.__name__ == saved["name"] and not registry.is_built_in(usual):
        return usual
    raise CheckpointError(
        f"{path} was saved by {saved['name']}, and a checkpoint has no code. Pass policy_class={saved['name']}."
    )

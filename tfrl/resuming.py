"""What becomes of saved state when a run is resumed with other settings: it is kept, brought up to date, or refused.

Most fields only say what happens next, and need nothing. Those that weights or stored rows depend on are named here.
"""

from collections.abc import Mapping

import numpy as np

from tfrl import nests
from tfrl.config import Config
from tfrl.config.options import same_setting
from tfrl.config.settings import noting_reads
from tfrl.data.costs import COSTS
from tfrl.envs.tasks import task_changes
from tfrl.errors import CheckpointError, printable, warn_idle
from tfrl.models import layer_state
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.replay.adders import STEPS_LEFT
from tfrl.replay.table import SavedReplay
from tfrl.runners.replay_kinds import burn_in_of, stored_columns
from tfrl.storage.state import State, under

# What these variables mean is fixed by the model's weights, so no override may add, drop or reshape one.
_BOUND_TO_WEIGHTS = ("model/", "target/", "obs_", "return_", "reward_")
# Any change that these keys of `model` make to the network shows in its variables, or they make none. Any other key
# may give the same weights another meaning, as an activation or a stride does.
_PLAIN_MODEL_KEYS = {
    *("fcnet_hiddens", "post_fcnet_hiddens", "use_lstm", "lstm_cell_size", "vf_share_layers", "intercept"),
    *("max_seq_len", "log_std_init", "custom_model_config", "refit_every", "refit_rows"),
}
_RESHAPING_FIELDS = {
    "normalize_observations",
    "normalize_rewards",
    "legacy_normalizers",
    "twin_q",
    "dueling",
    "num_atoms",
}
_RE3_ENCODER = ("embeds_dim", "encoder_net_config")


class StaleRowsError(CheckpointError):
    """A change of settings that the rows in replay cannot follow. `problem` says which, and the message adds advice."""

    def __init__(self, problem: str, further_advice: str = "") -> None:
        super().__init__(problem, further_advice)
        self.problem, self._further_advice = problem, further_advice

    def __str__(self) -> str:
        advice = "To go on with an empty replay, pass keep_replay=False (--no-keep-replay)."
        return printable(f"{self.problem} {advice} {self._further_advice}".strip())


class Changes:
    """How a config differs from the one that was saved. A key of `model` counts as a field, "model.key".

    Args:
        old: The saved config.
        new: That of the resumed run.
        env_classes: The names of the old and the new environment's class, if they differ.
    """

    def __init__(self, old: Config, new: Config, env_classes: tuple[object, str] | None) -> None:
        self.old, self.new = old, new
        before, after = _flat(old), _flat(new)
        self._values = {
            name: (before[name], value)
            for name, value in after.items()
            if name in before and not same_setting(before[name], value)
        }
        self.of_task = task_changes(old.to_dict(), new)
        if env_classes:
            self._values["env"] = env_classes
            self.of_task.add("env")
        self.names = set(self._values)
        if not (old.get("clip_rewards") or new.get("clip_rewards")):  # None and false.
            self.names.discard("clip_rewards")
        encoders = ([config.exploration_config.get(key) for key in _RE3_ENCODER] for config in (old, new))
        self.has_new_encoder = not same_setting(*encoders)
        self.has_other_costs = set(old.get("constraints") or ()) != set(new.get("constraints") or ())

    def describe(self, names: set[str]) -> str:
        return ", ".join("{} from {!r} to {!r}".format(name, *self._values[name]) for name in sorted(names))


def _flat(config: Config) -> dict[str, object]:
    fields = config.to_dict()
    del fields["policy_class"]
    return {f"model.{key}": value for key, value in fields.pop("model", {}).items()} | fields


def fit_state(
    state: State, before: Policy, after: Policy, changes: Changes, runner: int | None, keeps_rows: bool
) -> None:
    """Changes the saved state of a policy and its trainer, so that it suits another config.

    Args:
        state: That state.
        before: A new policy under the saved config.
        after: One under the new config.
        changes: How their configs differ.
        runner: The index of a runner, if that is where rows are postprocessed.
        keeps_rows: Whether the caller wants replay's rows even if they are of another task or reward.
    """
    state["policy"] = _policy_state(state["policy"], before, after, changes)
    own_rows = sum(len(SavedReplay(each["rows"])) for each in state.get("buffers", {}).values())
    if own_rows and not keeps_rows:  # In the buffers of a user's algorithm.
        _check_task(own_rows, {"clip_rewards"}, changes)
    if changes.names and after.config.replays:
        _fit_replay(state, before, after, runner, changes, keeps_rows)


def drop_replay(state: State) -> None:
    """Takes the rows out of the saved state of a trainer."""
    for key in ("replay", "replay_class", "waiting", "buffers"):
        state.pop(key, None)
    state["longest_sum"] = 1


def _policy_state(
    saved: Mapping[str, np.ndarray], before: Policy, after: Policy, changes: Changes
) -> dict[str, np.ndarray]:
    """The saved state, except for the variables that a changed field sets, such as a learning rate.

    Those are found by comparing two new policies, one under each config, at the saved step.
    """
    for policy in (before, after):
        policy.parts.clock.advance(saved["timestep"])
    old, new = before.get_state(), after.get_state()
    _check_network(old, new, changes)
    stale: tuple[str, ...] = ("re3/encoder/", "re3/memory/", "re3/distances/") if changes.has_new_encoder else ()
    # Rewards are scaled by the spread of their discounted sum, which the next fragment measures anew.
    stale += ("return_",) if changes.names & {"gamma", "clip_rewards"} else ()
    stale += ("reward_",) if "clip_rewards" in changes.names else ()
    stale += ("constraints/",) if changes.has_other_costs else ()
    merged = dict(saved)
    for name in old.keys() | new.keys():
        if name not in new:
            merged.pop(name, None)
        elif name.startswith(stale):
            merged[name] = new[name]
        elif name.startswith((*_BOUND_TO_WEIGHTS, layer_state.PREFIX)):
            continue
        elif name not in old or old[name].shape != new[name].shape:
            merged[name] = new[name]
        elif new[name].ndim == 0 or name.endswith("_seeds"):
            merged[name] = merged[name] if np.array_equal(old[name], new[name]) else new[name]
    return merged


def _check_network(old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray], changes: Changes) -> None:
    keys = {name for name in changes.names if name.startswith("model.")}
    meaningful = {name for name in keys if name.removeprefix("model.") not in _PLAIN_MODEL_KEYS}
    meaningful |= changes.names & {"action_range"} if changes.new.narrows_actions else set()
    if meaningful:
        raise CheckpointError(
            f"The saved weights do not fit another network, so a resumed run cannot change "
            f"{changes.describe(meaningful)}."
        )
    shapes = [{name: each[name].shape for name in each if name.startswith(_BOUND_TO_WEIGHTS)} for each in (old, new)]
    normalizes = any(name.startswith(("obs_", "return_", "reward_")) for name in old)
    if shapes[0] != shapes[1] or (normalizes and "legacy_normalizers" in changes.names):
        likely = keys | (changes.names & _RESHAPING_FIELDS)
        raise CheckpointError(
            "The saved weights do not fit another network or another kind of normalisation, so a resumed run cannot "
            f"change {changes.describe(likely or changes.names)}."
        )
    if "model.log_std_init" in keys:
        warn_idle("model.log_std_init", "a resumed run keeps the standard deviation that it has learned")


def _fit_replay(
    state: State, before: Policy, after: Policy, runner: int | None, changes: Changes, keeps_rows: bool
) -> None:
    if "replay_class" in state and (
        names_in_rows := changes.names & {"gamma", "clip_rewards", *["constraints"] * changes.has_other_costs}
    ):
        raise StaleRowsError(
            f"The rows in a {state['replay_class']} cannot be brought up to date, so a resumed run cannot change "
            f"{changes.describe(names_in_rows)}."
        )
    readable = ["waiting"] if "replay_class" in state else ["replay", "waiting"]
    # With shards, each one's arrays have a prefix of their own.
    names = [(key, name) for key in readable for name in state.get(key, ())]
    places = [(key, name.removesuffix("header")) for key, name in names if name.endswith("header")]
    buffers = {
        (key, prefix): SavedReplay(under(prefix[:-1], state[key]) if prefix else state[key]) for key, prefix in places
    }
    if filled := [buffer for buffer in buffers.values() if len(buffer)]:
        row, spare = nests.map_leaves(lambda leaf: leaf[:1], next(filled[0].batches(None))[0]), None
        if "exploration_config" in changes.names:  # It may record other columns.
            given = after.observation_space, after.action_space
            before, spare = (type(after)(*given, each.config, runner_index=runner) for each in (before, after))
        count = sum(map(len, filled))
        read = _check_rows(row, count, state.get("longest_sum", 1), before, spare, changes)
        if not keeps_rows:
            _check_task(count, read, changes)
    for (key, prefix), buffer in buffers.items():
        if "gamma" in changes.names:
            buffer.set_discounts(changes.new.gamma)
        if "seed" in changes.names:
            buffer.forget_random_state()
        state[key].update({prefix + name: array for name, array in buffer.state.items()})


def _check_rows(
    row: Columns, count: int, longest_sum: int, before: Policy, after: Policy | None, changes: Changes
) -> set[str]:
    """Refuses a change that stored rows cannot follow. Gives the fields that postprocessing reads."""
    read: set[str] = set()
    columns = _recorded(before, row, read)
    obstacles = {
        "gamma": f"sums of up to {longest_sum} discounted rewards (n_step)" if longest_sum > 1 else None,
        "clip_rewards": "rewards as they were clipped then",
    }
    if bool(changes.old.get("hindsight")) != bool(changes.new.get("hindsight")):
        obstacles["hindsight"] = "whole episodes" if STEPS_LEFT in row else "no whole episodes"
    if changes.has_other_costs:
        obstacles["constraints"] = "the costs that were limited then"
    if STEPS_LEFT in row:
        obstacles["num_replay_buffer_shards"] = "runs of steps that must stay together"
    if before.is_recurrent:
        obstacles["model.max_seq_len"] = "sequences as they were cut then"
        if burn_in_of(changes.old) != burn_in_of(changes.new):
            obstacles["burn_in"] = "the states from which burn-in started then"
    if changes.has_new_encoder and "obs_embeds" in row:
        obstacles["exploration_config"] = "the embeddings of the earlier encoder"
    elif after is not None and (others := columns ^ _recorded(after, row, set())):
        obstacles["exploration_config"] = f"other columns than would be recorded now ({', '.join(sorted(others))})"
    for name in sorted(changes.names):
        if obstacles.get(name):
            raise StaleRowsError(
                f"The {count:,} rows in replay hold {obstacles[name]}, so a resumed run cannot change "
                f"{changes.describe({name})}."
            )
    return read


def _check_task(count: int, read: set[str], changes: Changes) -> None:
    """Rows of another task or reward would be learned from as if they were this one's. Only the caller can tell."""
    if sources := changes.names & (changes.of_task | read):
        raise StaleRowsError(
            f"This run changes {changes.describe(sources)}, and the {count:,} rows in replay were recorded before.",
            "If they still hold, pass keep_replay=True (--keep-replay).",
        )


def _recorded(policy: Policy, row: Columns, read: set[str]) -> set[str]:
    """The columns that a policy would store for a step like `row` [1, ...]. Adds the fields that it read to `read`."""
    actions, _, extra = policy.compute_actions(row["obs"])
    step = {name: row[name] for name in ("obs", "new_obs", "rewards", "terminateds", "truncateds")}
    if limits := policy.config["constraints"]:
        step[COSTS] = dict.fromkeys(limits, row["rewards"])
    with noting_reads(read):
        return set(stored_columns(policy.postprocess_trajectory(step | extra | {"actions": actions})))

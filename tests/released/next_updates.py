"""What a released checkpoint does next: three updates on fixed rows, and then some steps of its own loop.

Variables load by position, so one that came back in another's place would change these numbers. `next-updates/` holds
what release 0.1.0 gave. To pin a new checkpoint, run this file with its name, under the release that saved it.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import tree

import tfrl

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints" / "format-1"
RECORDS = Path(__file__).with_name("next-updates")
ROWS = 16


def rows_for(policy):
    rng = np.random.default_rng(0)
    obs, new_obs = rng.uniform(0, 1, (2, ROWS, *policy.observation_space.shape))
    if policy.observation_space.dtype == np.uint8:
        obs, new_obs = (255 * obs).astype(np.uint8), (255 * new_obs).astype(np.uint8)
    state = [np.repeat(part[None], ROWS, 0) for part in policy.get_initial_state()]
    actions, state_out, columns = policy.compute_actions(obs, state)
    rows = columns | {"obs": obs, "new_obs": new_obs, "actions": actions, "rewards": rng.normal(size=ROWS)}
    rows |= {"terminateds": np.arange(ROWS) % 5 == 4, "truncateds": np.arange(ROWS) % 7 == 6}
    return policy.postprocess_trajectory(rows | ({"state_in": state, "state_out": state_out} if state else {}))


def updates(policy):
    rows = rows_for(policy)
    results = [policy.learn_on_batch(rows) for _ in range(3)]
    for result in results:
        result["learner_stats"].pop("update_latency", None)
    return results


def observed(name):
    """A flat dict of arrays."""
    with warnings.catch_warnings(action="ignore"):
        if name.startswith("apex"):  # Its loop is asynchronous, so no two runs agree.
            loaded = tfrl.load_policy(CHECKPOINTS / name)
            policy = type(loaded)(loaded.observation_space, loaded.action_space, loaded.config)
            policy.set_state(loaded.get_state())  # So it goes on with the saved draws.
            found = {"updates": updates(policy), "state": policy.get_state()}
            del found["state"]["timestep"]  # A policy alone counts its updates.
        else:
            with tfrl.load(CHECKPOINTS / name) as algorithm:
                found = {"updates": updates(algorithm.policy)}
                algorithm.learn(16, progress=False)
                found["state"] = algorithm.policy.get_state()
    return {"/".join(map(str, path)): np.asarray(leaf) for path, leaf in tree.flatten_with_path(found)}


if __name__ == "__main__":
    for each in sys.argv[1:]:
        with (RECORDS / f"{each}.npz").open("xb") as file:
            np.savez_compressed(file, **observed(each))

"""Play an exported policy. This needs TensorFlow, NumPy and Gymnasium, and not tfrl.

Usage: python examples/serve.py SAVED_MODEL [environment id] [steps]

It plays ten episodes of CartPole-v1, or of the environment named, and stops early after `steps`.
"""

import sys

import gymnasium
import numpy as np
import tensorflow as tf


def batch_of_one(name: str, value: object, specs: dict[str, tf.TensorSpec]) -> dict[str, tf.Tensor]:
    """An observation as the signature's inputs: `obs`, or `obs_<key>` for each part of a Dict or Tuple."""
    if name in specs:
        return {name: tf.constant(np.asarray(value)[None], specs[name].dtype)}
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, tuple) else ()
    return {key: tensor for at, part in parts for key, tensor in batch_of_one(f"{name}_{at}", part, specs).items()}


def play(path: str, env_id: str, steps: float, episodes: int = 10) -> list[float]:
    """The return of each episode."""
    model = tf.saved_model.load(path)
    act = model.signatures["serving_default"]
    specs = act.structured_input_signature[1]
    returns = []
    with gymnasium.make(env_id) as env:
        while len(returns) < episodes and steps > 0:
            obs, _ = env.reset(seed=len(returns))
            # A recurrent policy has a state, which is fed back from each step to the next.
            is_recurrent = "initial_state" in model.signatures
            state = model.signatures["initial_state"](batch_size=tf.constant(1)) if is_recurrent else {}
            total, done = 0.0, False
            while not done and steps > 0:
                out = act(**batch_of_one("obs", obs, specs), **state)
                state = {name: out[name.replace("state_in", "state_out")] for name in state}
                obs, reward, terminated, truncated, _ = env.step(out["actions"].numpy()[0])
                total, done, steps = total + float(reward), terminated or truncated, steps - 1
            returns.append(total)
    return returns


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    path, *rest = sys.argv[1:]
    steps = int(rest.pop()) if rest and rest[-1].isdigit() else np.inf
    scores = play(path, rest[0] if rest else "CartPole-v1", steps)
    print(f"Mean return {np.mean(scores):.1f} over {len(scores)} episodes, from the SavedModel alone")

"""A curriculum: the corridor grows whenever the agent has mastered it. Random steps never reach the end of the last.

Usage: python examples/curriculum.py [steps]
"""

import sys
from collections import deque

import gymnasium
import numpy as np

import tfrl

LONGEST = 24


class Corridor(gymnasium.Env):
    """Pays 1 at the far end. In each cell a sign shows which of two doors leads on; the other ends the episode."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.length = LONGEST

    def set_length(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.show_sign(), {}

    def step(self, action):
        if action != self.door:
            return self.show_sign(), 0.0, True, False, {}
        self.position += 1
        has_arrived = self.position >= self.length
        return self.show_sign(), float(has_arrived), has_arrived, False, {}

    def show_sign(self):
        self.door = self.np_random.integers(2)
        return np.float32([2 * self.door - 1, self.position / LONGEST])


class Curriculum(tfrl.callbacks.Callback):
    def __init__(self):
        self.length, self.recent = 1, deque(maxlen=50)

    def on_episode_end(self, algorithm, episode):
        self.recent.append(episode.total_reward)

    def on_train_result(self, algorithm, result):
        if len(self.recent) == self.recent.maxlen and np.mean(self.recent) > 0.7:
            self.length = min(2 * self.length, LONGEST)
            self.recent.clear()
        # In this process, in subprocesses or on Ray. Said each time, it also reaches those of a resumed run.
        algorithm.env_runner_group.call_envs("set_length", self.length)
        algorithm.metrics.log_value("corridor_length", self.length, window=1)

    def get_state(self):
        return {"length": self.length, "recent": list(self.recent)}

    def set_state(self, state):
        self.length, self.recent = state["length"], deque(state["recent"], self.recent.maxlen)


if __name__ == "__main__":
    with tfrl.PPO(Corridor, lr=1e-3, rollout_fragment_length=32, seed=0) as ppo:
        ppo.env_runner_group.call_envs("set_length", 1)
        ppo.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000, callbacks=Curriculum())
        # Evaluation has environments of its own, which keep their full length.
        print(f"Reached length {ppo.metrics.peek('corridor_length'):.0f}. At {LONGEST}: {ppo.evaluate(10)}")

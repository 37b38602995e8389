"""Goal environments whose every step can be told from its observation. This module loads no TensorFlow."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Trail(gymnasium.Env):
    """Achieves (a number that is drawn for the episode, the step). Its real goal is the step `reached_at` of it.

    Reaching a goal earns 0 and terminates; other steps earn minus the steps that the goal is away, or -9 for one of
    another episode. Episode lengths cycle through `lengths`, and end as `end` says.
    """

    def __init__(self, lengths=(5,), end="truncated", reached_at=99, action_space=None):
        goals = spaces.Box(0, 2**20, (2,), np.float32)
        self.observation_space = spaces.Dict({"achieved_goal": goals, "desired_goal": goals})
        self.action_space = action_space or spaces.Discrete(2)
        self.lengths, self.end, self.reached_at, self.episodes = lengths, end, reached_at, 0

    def observe(self):
        achieved, desired = np.float32([[self.serial, self.steps], [self.serial, self.reached_at]])
        return {"achieved_goal": achieved, "desired_goal": desired}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.serial, self.steps = self.np_random.integers(2**20), 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        obs, info = self.observe(), self.info()
        goals = obs["achieved_goal"], obs["desired_goal"], info
        is_reached = self.steps == self.reached_at
        is_over = not is_reached and self.steps == self.lengths[self.episodes % len(self.lengths)]
        self.episodes += is_reached or is_over
        has_fallen = is_over and self.end == "terminated"
        return obs, float(self.compute_reward(*goals)), is_reached or has_fallen, is_over and not has_fallen, info

    def info(self):
        return {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        gaps = np.abs(achieved_goal - desired_goal)
        return np.where(gaps[..., 0] == 0, -gaps[..., 1], -9.0)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


def assert_relabelled(rows, n_step=1, gamma=0.99):
    """Rows of a `Trail` whose episodes are cut at 5 steps are what their goals would have made them."""
    for row in range(len(rows["rewards"])):
        (serial, step), goal = rows["obs"]["achieved_goal"][row], rows["obs"]["desired_goal"][row]
        assert goal[0] == serial and (goal[1] == 99 or step < goal[1] <= 5)
        last = int(min(step + n_step, goal[1], 5))
        expected = sum(gamma**ahead * (each - goal[1]) for ahead, each in enumerate(range(int(step) + 1, last + 1)))
        assert np.isclose(rows["rewards"][row], expected) and np.isclose(rows["discounts"][row], gamma ** (last - step))
        assert rows["new_obs"]["achieved_goal"][row].tolist() == [serial, last]
        assert rows["new_obs"]["desired_goal"][row].tolist() == goal.tolist()
        assert (rows["terminateds"][row], rows["truncateds"][row]) == (last == goal[1], last == 5)

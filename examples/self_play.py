"""Self-play at tic-tac-toe, against a pool of the learner's earlier copies. Needs the `pettingzoo` extra.

Usage: python examples/self_play.py [steps]
"""

import sys
from collections import deque

import numpy as np

import tfrl

SIDES = ("player_1", "player_2")
POOL_SIZE = 5


class League(tfrl.callbacks.Callback):
    """Says who plays whom, and copies the learner into the pool whenever it beats that."""

    def __init__(self):
        self.pool, self.num_copies = ["random"], 0
        self.results = deque(maxlen=400)

    def mapping(self, agent, episode):
        """The learner changes sides after each game, and opponents after every two."""
        return "learner" if agent == SIDES[episode % 2] else self.pool[episode // 2 % len(self.pool)]

    def on_episode_end(self, algorithm, episode):
        (side,) = (agent for agent, policy in episode.policy_ids.items() if policy == "learner")
        self.results.append(episode.agent_returns[side])

    def on_train_result(self, algorithm, result):
        win_rate = np.mean(np.array(self.results) > 0)
        algorithm.metrics.log_value("win_rate", win_rate, window=1)
        if len(self.results) < self.results.maxlen or win_rate < 0.6:
            return
        name = f"copy_{self.num_copies % POOL_SIZE}"
        if name in self.pool:  # The pool is full, so the oldest copy makes way.
            algorithm.policies[name].set_weights(algorithm.policies["learner"].get_weights())
        else:
            algorithm.add_policy(name, copy_of="learner")
            self.pool.append(name)
        self.num_copies += 1
        self.results.clear()

    def get_state(self):
        """The copies are in each checkpoint already. To resume, give `tfrl.load` the mapping, and `learn` this."""
        return {"pool": self.pool, "num_copies": self.num_copies, "results": list(self.results)}

    def set_state(self, state):
        self.pool, self.num_copies = list(state["pool"]), state["num_copies"]
        self.results = deque(state["results"], self.results.maxlen)


if __name__ == "__main__":
    league = League()
    policies = {"learner": {}, "random": {"policy_class": tfrl.RandomPolicy}}
    settings = {"lr": 2e-3, "num_envs": 16, "num_epochs": 4, "minibatch_size": 256, "entropy_coeff": 0.05, "seed": 0}
    with tfrl.PPO("classic/tictactoe-v3", policies=policies, policy_mapping_fn=league.mapping, **settings) as ppo:
        ppo.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 150_000, callbacks=league)
        print(f"{league.num_copies} copies made. Win rate against the pool: {ppo.metrics.peek('win_rate'):.2f}")
        for side, other in (SIDES, SIDES[::-1]):
            played = ppo.evaluate(200, policy_mapping_fn={side: "learner", other: "random"})
            print(f"As {side}, against random moves: mean return {played.agent_returns[side]:.2f}")

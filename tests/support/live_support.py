"""A clock that tests move, and small learners and systems for `tfrl.Live`."""

import numpy as np
import pandas as pd
from gymnasium import spaces

import tfrl

OBS, AMOUNT, CHOICE = spaces.Box(-1e4, 1e4, (2,)), spaces.Box(0, 10, (1,)), spaces.Discrete(3)
SMALL = {"model": {"fcnet_hiddens": [8]}, "train_batch_size": 8, "seed": 0}


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


def dqn(**fields):
    """It makes no updates, unless `learning_starts` is given."""
    defaults = {"observation_space": OBS, "action_space": CHOICE, "learning_starts": 10**9, "replay_capacity": 5000}
    return tfrl.DQN(**SMALL | defaults | fields)


def plain_bandit(**config):
    """With a fixed penalty its fit does not depend on how rows are batched."""
    return tfrl.BanditTFPolicy(OBS, CHOICE, {"seed": 0, "model": {"lambda_": 1.0}} | config)


def shop_log(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    values = {"country": ["de", "fr", None], "age": [20, 50, np.nan], "item": ["bag", "hat", "scarf"], "prob": [1 / 3]}
    log = pd.DataFrame({name: rng.choice(each, rows) for name, each in values.items()})
    return log.assign(click=rng.random(rows) < 0.1 + 0.4 * ((log.country == "de") & (log.item == "hat")))


def shop(catalogue=None, **config):
    config = {"seed": 0} | config
    return tfrl.BanditTFPolicy.from_logs(
        shop_log(), ["country", "age"], "item", "click", "prob", config, catalogue=catalogue
    )


def play_out_of_order(live, rng, lengths, learn_share=0.15):
    """Plays interleaved episodes whose observations are [episode, step]. Rewards come at any later time, some twice.

    Even episodes terminate. Gives each one's (actions, rewards).
    """
    played, owed, open_ = [([], []) for _ in lengths], [], list(range(len(lengths)))
    while open_ or owed:
        if owed and (not open_ or rng.random() < 0.4):
            id, reward = owed.pop(rng.integers(len(owed)))
            if rng.random() < 0.3:
                live.reward(id, -77.0)
            live.reward(id, reward)
        else:
            episode = open_[rng.integers(len(open_))]
            actions, rewards = played[episode]
            if len(actions) == lengths[episode]:
                live.end(f"e{episode}", [episode, len(actions)], terminated=episode % 2 == 0)
                open_.remove(episode)
            else:
                decision = live.act([episode, len(actions)], episode=f"e{episode}")
                actions.append(decision.action)
                rewards.append(float(rng.integers(1, 100)))
                owed.append((decision.id, rewards[-1]))
        if rng.random() < learn_share:
            live.learn()
        yield played


def n_step_rows(played, n, gamma):
    """By (episode, step): (action, sum, discount, next step, terminated, truncated)."""
    rows = {}
    for episode, (actions, rewards) in enumerate(played):
        for step, action in enumerate(actions):
            summed = rewards[step : step + n]
            ends = step + n >= len(rewards)
            total = sum(gamma**k * reward for k, reward in enumerate(summed))
            flags = ends and episode % 2 == 0, ends and episode % 2 == 1
            rows[episode, step] = (np.ravel(action)[0], total, gamma ** len(summed), step + len(summed), *flags)
    return rows


def stored_rows(replay):
    """The same of a replay. A row that is there twice fails."""
    rows, found = replay.rows(), {}
    for index in range(len(replay)):
        key = tuple(rows["obs"][index].astype(int).tolist())
        assert key not in found and rows["new_obs"][index, 0] == key[0]
        numbers = np.ravel(rows["actions"][index])[0], rows["rewards"][index], rows["discounts"][index]
        found[key] = (*numbers, rows["new_obs"][index, 1], rows["terminateds"][index], rows["truncateds"][index])
    return found


def assert_same_rows(found, wanted):
    assert found.keys() == wanted.keys()
    np.testing.assert_allclose([found[key] for key in wanted], list(wanted.values()), rtol=1e-5)

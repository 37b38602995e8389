"""Tiny PettingZoo environments with known answers. Subprocesses import this module, so it loads no TensorFlow."""

import copy

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

NAMES = ["a", "b", "c"]


class Scripted:
    """Plays `script`, a list with one dict for the reset and one for each step, again in each episode.

    A dict may have `turn` (the agents that act next), `rewards`, `terminated`, `truncated` and `joins`. Without a
    script each episode has a random one. An observation is (episode, step, agent, a number of this environment's).
    `journal` has all that happened: ("turn" | "end", agent, obs, terminated, truncated), ("reward", agent, reward),
    ("action", agent, action) and ("reset",).
    """

    metadata, render_mode = {"render_modes": []}, None

    def __init__(self, script=None, masks="observation", action_space=None, with_state=False):
        self.possible_agents, self.script, self.masks, self.with_state = list(NAMES), script, masks, with_state
        self.actions = action_space or spaces.Discrete(3)
        self.journal, self.episode, self.rng = [], -1, np.random.default_rng()

    def observation_space(self, agent):
        box = spaces.Box(0, 1e4, (4,))
        return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3)) if self.masks == "observation" else box

    def action_space(self, agent):
        return self.actions

    def state(self):
        if not self.with_state:
            raise NotImplementedError
        return np.float32([self.episode, self.time])

    def mask(self, agent):
        """Nothing for an agent that waits, and otherwise all but one action."""
        return np.int8([agent in self.turn and index != self.time % 3 for index in range(3)])

    def numbers(self, agent):
        return np.float32([self.episode, self.time, NAMES.index(agent), self.label])

    def observe(self, agent):
        if self.masks == "observation":
            return {"observation": self.numbers(agent), "action_mask": self.mask(agent)}
        return self.numbers(agent)

    def info(self, agent):
        return {"action_mask": self.mask(agent)} if self.masks == "info" else {}

    def begin(self, seed):
        if seed is not None:
            self.rng, self.episode, self.journal = np.random.default_rng(seed), -1, []
            self.label = self.rng.random(dtype=np.float32)
        self.episode, self.time, self.live = self.episode + 1, -1, []
        self.lines = iter(self.script or random_script(self.rng, self.most_at_once))
        self.journal.append(("reset",))
        return self.advance({})

    def advance(self, actions):
        """Gives the script's next line, with all its keys."""
        for agent in self.turn if actions else ():
            assert actions[agent] in self.actions, actions
            assert self.masks is None or self.mask(agent)[actions[agent]], "a masked action"
            self.journal.append(("action", agent, actions[agent]))
        line = {"turn": [], "rewards": {}, "terminated": [], "truncated": [], "joins": []} | next(self.lines)
        self.time, self.turn, ended = self.time + 1, list(line["turn"]), [*line["terminated"], *line["truncated"]]
        self.live = [each for each in (*self.live, *line["joins"]) if each not in ended]
        self.journal += [("reward", agent, reward) for agent, reward in line["rewards"].items()]
        for agent in (*ended, *self.turn):
            flags = agent in line["terminated"], agent in line["truncated"]
            self.journal.append(("end" if agent in ended else "turn", agent, self.numbers(agent), *flags))
        return line


def random_script(rng, most_at_once):
    """Agents join, leave, return and wait. Rewards reach any that is there."""
    live, length = [], rng.integers(1, 12)
    for time in range(length + 1):
        line = {"joins": [each for each in NAMES if each not in live and rng.random() < (0.2 if time else 0.7)]}
        line["joins"] = [] if time == length else line["joins"] or ([] if live else ["b"])
        live += line["joins"]
        line["rewards"] = {each: float(rng.integers(1, 9)) for each in live if time and rng.random() < 0.6}
        ended = list(live) if time == length else [each for each in live[1:] if rng.random() < 0.15]
        ended = [each for each in ended if each not in line["joins"]]
        line["terminated"] = [each for each in ended if rng.random() < 0.5]
        line["truncated"] = [each for each in ended if each not in line["terminated"]]
        live = [each for each in live if each not in ended]
        line["turn"] = [str(each) for each in rng.permutation(live)[: rng.integers(1, most_at_once + 1)]]
        yield line


class Turns(Scripted, AECEnv):
    most_at_once = 1

    def reset(self, seed=None, options=None):
        self.agents, self._cumulative_rewards, self.terminations, self.truncations = [], {}, {}, {}
        self._skip_agent_selection = None
        self.follow(self.begin(seed))

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
        else:
            self._cumulative_rewards[agent] = 0
            self.follow(self.advance({agent: action}))

    def follow(self, line):
        self.agents += line["joins"]
        self._cumulative_rewards |= dict.fromkeys(line["joins"], 0)
        self.rewards = {agent: line["rewards"].get(agent, 0) for agent in self.agents}
        self._accumulate_rewards()
        self.terminations = {agent: agent in line["terminated"] for agent in self.agents}
        self.truncations = {agent: agent in line["truncated"] for agent in self.agents}
        self.infos = {agent: self.info(agent) for agent in self.agents}
        self.agent_selection = (self.turn or self.agents)[0]
        self._deads_step_first()


class Together(Scripted, ParallelEnv):
    """With masks, an agent that waits has one that allows nothing. Without, it gets no observation."""

    most_at_once = 3

    def reset(self, seed=None, options=None):
        self.agents = []
        obs, *_, infos = self.follow(self.begin(seed))
        return obs, infos

    def step(self, actions):
        assert self.masks is None or actions.keys() == set(self.agents)
        return self.follow(self.advance(actions))

    def follow(self, line):
        told, self.agents = [*self.agents, *line["joins"]], list(self.live)
        seeing = [each for each in told if self.masks or each in self.turn or each not in self.live]
        flags = ({agent: agent in line[name] for agent in told} for name in ("terminated", "truncated"))
        infos = {agent: self.info(agent) for agent in told}
        return {agent: self.observe(agent) for agent in seeing}, dict(line["rewards"]), *flags, infos


def rows_of(journal, agent):
    """The slow reference: one agent's (obs, action, reward, new_obs, terminated, truncated), from a journal."""
    rows, obs, action, reward = [], None, None, 0.0
    for kind, _, *rest in (entry for entry in journal if entry[1:2] == (agent,)):
        if kind == "action":
            action, reward = rest[0], 0.0
        elif kind == "reward":
            reward += rest[0]
        else:
            if action is not None:
                rows.append((tuple(obs), action, reward, tuple(rest[0]), *rest[1:]))
            obs, action = rest[0], None
    return rows


def returns_of(journal):
    """Each agent's return in each episode that has begun."""
    episodes = []
    for kind, *rest in journal:
        if kind == "reset":
            episodes.append({})
        elif kind in ("reward", "end"):
            episodes[-1][rest[0]] = episodes[-1].get(rest[0], 0.0) + (rest[1] if kind == "reward" else 0)
    return episodes


def taking_turns(*rewards):
    """A script in which a and b alternate, each step pays as given, and the last one ends both."""
    lines = [{"joins": ["a", "b"]}, *({"rewards": each} for each in rewards)]
    return [line | {"turn": ["ab"[time % 2]]} for time, line in enumerate(lines[:-1])] + [
        lines[-1] | {"terminated": ["a", "b"]}
    ]


class Alone(ParallelEnv):
    """A Gymnasium environment as the one agent of a PettingZoo one."""

    metadata = {"render_modes": []}
    possible_agents = ["only"]

    def __init__(self, env):
        self.env = env

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["only"]
        return tuple({"only": each} for each in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions["only"])
        self.agents = [] if result[2] or result[3] else ["only"]
        return tuple({"only": each} for each in result)


class Cues(ParallelEnv):
    """Each agent sees -1 or 1, and then 0 for `delay` steps. Its last action earns 1 for matching the sign.

    The second agent must take the other side, and with `wide` has a longer observation. Episodes are all alike in
    length and draw nothing, unless `is_random`. `hidden` adds a reward that only the state foretells.
    """

    metadata = {"render_modes": []}
    possible_agents = ["left_0", "right_0"]

    def __init__(self, delay=0, action_space=None, wide=False, is_random=True, hidden=0.0):
        self.delay, self.is_random, self.hidden = delay, is_random, hidden
        self.actions, self.rng = action_space or spaces.Discrete(2), np.random.default_rng()
        self.widths = dict(zip(self.possible_agents, (1, 1 + wide), strict=True))

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (self.widths[agent],))

    def action_space(self, agent):
        return copy.copy(self.actions)

    def state(self):
        return np.float32([self.secret])

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        *cues, self.secret = self.rng.choice([-1, 1], 3) if self.is_random else (1, -1, 1)
        self.agents, self.steps = list(self.widths), 0
        self.cues = dict(zip(self.agents, cues, strict=True))
        return self.observe(1), {agent: {} for agent in self.agents}

    def observe(self, strength):
        return {agent: np.full(width, strength * self.cues[agent], np.float32) for agent, width in self.widths.items()}

    def step(self, actions):
        self.steps += 1
        ended, rewards = self.steps > self.delay, {}
        for agent, side in zip(self.widths, (1, -1), strict=True):
            assert actions[agent] in self.actions, actions
            is_right = (np.sum(actions[agent]) > 0) == (side * self.cues[agent] > 0)
            rewards[agent] = ended * (is_right + self.hidden * self.secret)
        self.agents = [] if ended else self.agents
        flags = dict.fromkeys(rewards, ended), dict.fromkeys(rewards, False)
        return self.observe(0), rewards, *flags, {agent: {} for agent in rewards}


class OddIds(Cues):
    """Its agents' ids would clear a terminal, and forge a line."""

    possible_agents = ["\x1b[2J", "b\nc"]


def wide_cues():
    return Cues(wide=True)

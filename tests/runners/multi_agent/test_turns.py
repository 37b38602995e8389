"""From turns to rows, against a reference that follows one agent at a time."""

import functools

import gymnasium
import numpy as np
import pytest
from games import NAMES, Alone, Cues, Together, Turns, returns_of, rows_of, taking_turns
from pettingzoo import ParallelEnv
from pettingzoo.utils import turn_based_aec_to_parallel
from probes import TINY, TINY_LSTM, Counter, assert_identical

import tfrl

KINDS = pytest.mark.parametrize("kind", [Turns, Together])
SMALL = {"model": TINY, "seed": 0, "num_envs": 1, "compile": "eager"}


class Sampler(tfrl.Algorithm):
    """Keeps each policy's fragments, and learns nothing."""

    config_class, policy_class = tfrl.PPOConfig, tfrl.PPOPolicy

    def __init__(self, *args, **settings):
        self.fragments = {}
        super().__init__(*args, **SMALL | settings)

    def training_step(self):
        fragment = self.env_runner_group.sample_fragment()
        name = next(name for name, policy in self.policies.items() if policy is self.policy)
        self.fragments.setdefault(name, []).append(fragment)

    def rows(self, iterations=1):
        """Each policy's rows so far, lane by lane in each fragment."""
        for _ in range(iterations):
            self.train()
        return {name: [row for each in own for row in as_rows(each)] for name, own in self.fragments.items()}


class Episodes(tfrl.callbacks.Callback):
    def __init__(self):
        self.seen = []

    def on_episode_end(self, algorithm, episode):
        self.seen.append(episode)


def numbers(obs):
    return obs["observation"] if isinstance(obs, dict) else obs


def as_rows(fragment):
    obs, new_obs = numbers(fragment["obs"]), numbers(fragment["new_obs"])
    for lane, step in np.argwhere(fragment["loss_mask"].T):
        action, reward, *flags = (
            fragment[name][step, lane].item() for name in ("actions", "rewards", "terminateds", "truncateds")
        )
        yield tuple(obs[step, lane]), action, reward, tuple(new_obs[step, lane]), *flags


def brief(rows):
    """(agent, step, reward, the step of new_obs, how it ended)."""
    return [
        (NAMES[int(obs[2])], obs[1], reward, new_obs[1], "terminated" * terminated + "truncated" * truncated)
        for obs, _, reward, new_obs, terminated, truncated in rows
    ]


def played(kind, script, **settings):
    with Sampler(lambda: kind(script), rollout_fragment_length=len(script) - 1, **settings) as sampler:
        return sorted(brief(sampler.rows().get("default_policy", [])))


@KINDS
@pytest.mark.parametrize(("masks", "length", "seed"), [("observation", 1, 0), ("info", 3, 1), (None, 17, 2)])
def test_random_schedules_of_turns(kind, masks, length, seed):
    def mapping(agent, episode):
        return "xyz"[(episode + (agent == "a")) % 3]

    episodes = Episodes()
    settings = {"policies": ["x", "y", "z"], "policy_mapping_fn": mapping, "policies_to_train": ["x", "y", "z"]}
    config = tfrl.PPOConfig(num_envs=3, rollout_fragment_length=length, **settings).callbacks(episodes)
    with Sampler(
        functools.partial(kind, masks=masks), config=config, seed=seed, num_envs=3, compile="graph"
    ) as sampler:
        found = sampler.rows(68 // length)
        journals = sampler.env_runner_group.call_envs("journal")
        labels = sampler.env_runner_group.call_envs("label")
        assert sampler.env_steps == 3 * length * (68 // length)
        assert [int(each.timestep) for each in sampler.policies.values()] == [sampler.env_steps] * 3
    wanted = [row for journal in journals for agent in NAMES for row in rows_of(journal, agent)]
    assert len(wanted) > 150
    assert sorted(row for rows in found.values() for row in rows) == sorted(wanted)
    for env, journal in enumerate(journals):
        own = [each for each in episodes.seen if each.env_index == env]
        assert [each.agent_returns for each in own] == returns_of(journal)[: len(own)]
        assert len(own) >= len(returns_of(journal)) - 1
        for name, rows in found.items():  # Each row went to the policy that played it.
            for episode, _, agent, _ in (row[0] for row in rows if row[0][3] == labels[env] and row[0][0] < len(own)):
                assert own[int(episode)].policy_ids[NAMES[int(agent)]] == name
    for fragment in (each for own in sampler.fragments.values() for each in own):
        goes_on = fragment["loss_mask"][1:] & ~(fragment["terminateds"] | fragment["truncateds"])[:-1]
        assert_identical(numbers(fragment["obs"])[1:][goes_on], numbers(fragment["new_obs"])[:-1][goes_on])
        assert not (fragment["loss_mask"][1:] & ~fragment["loss_mask"][:-1]).any()


@KINDS
def test_the_winning_move_pays_the_losers_last_action(kind):
    assert played(kind, taking_turns({}, {"a": -1, "b": 1})) == [
        ("a", 0, -1, 2, "terminated"),
        ("b", 1, 1, 2, "terminated"),
    ]


@KINDS
def test_rewards_add_up_while_an_agent_waits(kind):
    assert played(kind, taking_turns({"a": 1}, {"a": 2}, {}))[0] == ("a", 0, 3, 2, "")


@KINDS
def test_ending_early_joining_late_and_ending_before_acting(kind):
    script = [
        {"joins": ["a", "c"], "turn": ["a"]},
        {"terminated": ["c"], "rewards": {"c": 5}, "joins": ["b"], "turn": ["b"]},
        {"truncated": ["a"], "turn": ["b"]},
        {"terminated": ["b"]},
    ]
    assert played(kind, script) == [("a", 0, 0, 2, "truncated"), ("b", 1, 0, 2, ""), ("b", 2, 0, 3, "terminated")]
    with Sampler(lambda: kind(script)) as sampler:
        result = sampler.evaluate(2)
    assert (result.agent_returns, result.mean_return) == ({"a": 0, "b": 0, "c": 5}, pytest.approx(5 / 3))


@KINDS
def test_an_id_that_returns_has_a_new_recurrent_state(kind):
    script = [
        {"joins": ["a", "b"], "turn": ["a"]},
        {"turn": ["b"]},
        {"turn": ["a"]},
        {"terminated": ["a"], "turn": ["b"]},
        {"joins": ["a"], "turn": ["a"]},
        {"terminated": ["a", "b"]},
    ]
    settings = {"policies": NAMES, "rollout_fragment_length": 5, "model": TINY_LSTM}
    with Sampler(lambda: kind(script), **settings) as sampler:
        assert [step for _, step, *_ in brief(sampler.rows()["a"])] == [0, 2, 4]
    (fragment,) = sampler.fragments["a"]
    for before, after in zip(fragment["state_in"], fragment["state_out"], strict=True):
        assert after[0].any()
        assert_identical(before[:, 0], np.stack([0 * after[0, 0], after[0, 0], 0 * after[0, 0]]))


@KINDS
def test_a_row_waits_for_the_next_fragment_and_comes_once(kind):
    with Sampler(lambda: kind(taking_turns({"a": 1}, {"a": 2}, {}, {})), rollout_fragment_length=1) as sampler:
        assert sampler.rows() == {}
        assert brief(sampler.rows()["default_policy"]) == [("a", 0, 3, 2, "")]
        assert [each[:2] for each in brief(sampler.rows()["default_policy"])] == [("a", 0), ("b", 1)]


def test_one_call_for_each_policy_at_a_step_and_none_for_a_waiting_agent(monkeypatch):
    script = [{"joins": NAMES, "turn": ["a", "b"]}, {"turn": ["c"]}, {"turn": NAMES}, {"terminated": NAMES}]
    settings = {"policy_mapping_fn": {"a": "x", "b": "x", "c": "y"}, "num_envs": 4, "rollout_fragment_length": 3}
    with Sampler(lambda: Together(script), **settings) as sampler:
        calls = []
        for name, policy in sampler.policies.items():
            actor = policy.parts.actor

            def act(obs, *args, name=name, act=actor.act):
                calls.append((name, len(obs["observation"]), bool(obs["action_mask"].numpy().any(1).all())))
                return act(obs, *args)

            monkeypatch.setattr(actor, "act", act)
        sampler.train()
    assert calls == [("x", 8, True), ("y", 4, True), ("x", 8, True), ("y", 4, True)]


@pytest.mark.parametrize(
    ("name", "make", "settings"),
    [
        ("PPO", lambda: gymnasium.make("CartPole-v1", max_episode_steps=11), {"model": TINY_LSTM, "num_epochs": 1}),
        ("TD3", lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5), {"learning_starts": 20, "n_step": 2}),
        ("DQN", functools.partial(Counter, [3, 5]), {"learning_starts": 20, "normalize_rewards": True}),
    ],
)
@pytest.mark.medium
def test_one_agent_gets_the_batches_of_the_plain_environment(name, make, settings):
    class Fragments(tfrl.callbacks.Callback):
        def on_sample(self, algorithm, fragment):
            found[-1].append(dict(fragment))

    found, states = [], []
    settings = {"model": TINY, "seed": 0, "num_envs": 2, "rollout_fragment_length": 8, "compile": "graph"} | settings
    for env in (make, lambda: Alone(make())):
        found.append([])
        with getattr(tfrl, name)(env, **settings) as algorithm:
            states.append(algorithm.learn(48, callbacks=Fragments(), progress=False).policy.get_state())
    assert len(found[0]) == 3
    assert_identical(*found)
    assert_identical(*states)


def test_whole_episodes_are_shared_out_and_numbered_in_turn():
    asked = []

    def mapping(agent, episode):
        asked.append(episode)
        return "p"

    with Sampler(Turns, num_envs=3, policies=["p"], policy_mapping_fn=mapping, compile="graph") as sampler:
        batch = sampler.env_runner_group.sample(num_episodes=7)
        journals = sampler.env_runner_group.call_envs("journal")
    assert [len(returns_of(each)) for each in journals] == [3, 2, 2]
    assert batch.count == sum(len(rows_of(each, agent)) for each in journals for agent in NAMES)
    assert sorted(set(asked)) == list(range(7))


class KeepsItsAgents(Together):
    """Ended agents stay listed, flagged and in need of an action, until the episode is over."""

    def follow(self, line):
        before = getattr(self, "flags", {}) if self.time else {}
        obs, rewards, terminations, truncations, infos = super().follow(line)
        self.flags = terminations = terminations | {agent: True for agent in before if before[agent]}
        self.agents = list(terminations)
        return obs, rewards, terminations, truncations, infos


class DropsItsAgents(Turns):
    """Ended agents get no last turn."""

    def follow(self, line):
        super().follow(line)
        self.agents = list(self.live)
        self.agent_selection = (self.turn or [None])[0]


@pytest.mark.parametrize("kind", [KeepsItsAgents, DropsItsAgents])
def test_environments_that_bend_the_rules(kind):
    script = [{"joins": ["a", "b"], "turn": ["a"]}, {"terminated": ["a"], "rewards": {"a": 2}, "turn": ["b"]}]
    script += [{"turn": ["b"]}, {"terminated": ["b"], "rewards": {"b": 3}}]
    if kind is DropsItsAgents:
        assert played(kind, taking_turns({}, {"b": 10}, {"b": -1}))[-1][:3] == ("b", 1, 9)
    ends = [(agent, reward, end) for agent, _, reward, _, end in played(kind, script)]
    assert ends == [("a", 2, "terminated"), ("b", 0, ""), ("b", 3, "terminated")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda result: result[1].update(right_0=np.nan), "reward of 'right_0' is nan"),
        (lambda result: result[0].update(right_0=np.float32([np.inf])), "observation of 'right_0' has inf"),
        (lambda result: result[0].update(right_0=np.zeros(3)), "observation of 'right_0' has shape"),
        (lambda result: result[1].update(team=1.0), "for 'team'. Its agents are"),
        (lambda result: result[0].update(rihgt=result[0].pop("right_0")), "for 'rihgt'"),
        (lambda result: result.pop(), r"must return \(observations, rewards"),
    ],
)
def test_bad_data_names_its_agent_and_the_next_sample_starts_anew(change, message):
    class Faulty(Cues):
        is_faulty = True

        def step(self, actions):
            result = list(super().step(actions))
            if Faulty.is_faulty:
                change(result)
            return result

    with Sampler(lambda: Faulty(delay=2), rollout_fragment_length=3) as sampler:
        with pytest.raises(tfrl.DataError, match=message):
            sampler.train()
        Faulty.is_faulty = False
        assert [row[4] for row in sampler.rows()["default_policy"]] == [False, False, True] * 2


def test_rllibs_flag_for_all_ends_every_agent():
    class Flagged(Together):
        def follow(self, line):
            obs, rewards, _, truncations, infos = super().follow(line | {"terminated": []})
            self.agents = ["a", "b"]
            return obs, rewards, {"__all__": bool(line["terminated"])}, truncations, infos

    assert played(Flagged, taking_turns({}, {"a": 1})) == played(Together, taking_turns({}, {"a": 1}))


def test_a_turn_based_game_in_parallel_form_has_rows_only_for_moves():
    script = taking_turns({}, {}, {}, {})
    converted = played(lambda script: turn_based_aec_to_parallel(Turns(script, masks=None)), script)
    assert converted == played(Turns, script)

    class Announcing(Together):
        def info(self, agent):
            return {"active_agent": (self.turn or [agent])[0]}

        def follow(self, line):
            _, *rest = super().follow(line)
            return {agent: self.observe(agent) for agent in "ab"}, *rest

    assert played(functools.partial(Announcing, masks=None), script) == converted


@pytest.mark.parametrize("unpaid_moves", [0, 120])
def test_rewards_that_last_does_not_show_are_refused(unpaid_moves):
    class Forgetful(Turns):
        def _accumulate_rewards(self):
            pass

    with pytest.raises(tfrl.DataError, match="gives 'a' a reward of 0.*add up to 3"):
        played(Forgetful, taking_turns(*[{}] * unpaid_moves, {"a": 1}, {"a": 2}, {}), compile="graph")


class Lives(ParallelEnv):
    """For 40 steps, a is flagged at the steps `ends` and stays listed, and b plays throughout. Step t pays t."""

    possible_agents = ["a", "b"]

    def __init__(self, ends, flag="terminated"):
        self.ends, self.flag, self.actions = ends, flag, []

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 100, (3,))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(1000)

    def observe(self):
        return {agent: np.float32([1, self.time, NAMES.index(agent)]) for agent in "ab"}

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["a", "b"], 0
        return self.observe(), {"a": {}, "b": {}}

    def step(self, actions):
        self.actions.append(actions["a"])
        self.time += 1
        flags = {"terminated": {}, "truncated": {}} | {self.flag: {"a": self.time in self.ends}}
        if self.time == 40:
            self.agents, flags["truncated"]["b"] = [], True
        return self.observe(), dict.fromkeys("ab", self.time), flags["terminated"], flags["truncated"], {}


@pytest.mark.parametrize(
    ("ends", "flag"),
    [(range(2, 41, 2), "terminated"), (range(4, 41, 4), "truncated"), ((1, 5, 6, 7, 20, 39, 40), "terminated")],
)
def test_an_agent_that_is_flagged_and_plays_on_is_played_by_its_policy(ends, flag):
    env, settings = Lives(ends, flag), {"policies": ["a", "b"], "model": TINY_LSTM, "compile": "graph"}
    with Sampler(env, rollout_fragment_length=40, **settings) as sampler:
        rows, logged = sampler.rows(), sampler.metrics.peek()
    assert brief(rows["a"]) == [("a", step - 1, step, step, flag * (step in ends)) for step in range(1, 41)]
    assert [row[1] for row in rows["a"]] == env.actions
    assert (len(rows["b"]), logged["agents"]["a"]["episode_return_mean"]) == (40, 820)
    (fragment,) = sampler.fragments["a"]
    assert np.flatnonzero(~fragment["state_in"][0].any((1, 2))).tolist() == [0, *ends[:-1]]


def test_an_agent_that_stays_flagged_has_no_more_rows_but_keeps_its_rewards():
    episodes = Episodes()
    config = tfrl.PPOConfig().callbacks(episodes)
    with Sampler(Lives(range(3, 41)), config=config, rollout_fragment_length=40, compile="graph") as sampler:
        rows = [row for row in brief(sampler.rows()["default_policy"]) if row[0] == "a"]
    assert rows == [("a", 0, 1, 1, ""), ("a", 1, 2, 2, ""), ("a", 2, 3, 3, "terminated")]
    assert [(each.agent_returns, each.terminated) for each in episodes.seen] == [({"a": 820, "b": 820}, False)]


def test_a_sample_that_is_refused_for_one_policy_counts_for_none():
    scripts = [taking_turns({}, {"b": 1e30}, {}, {}), taking_turns({}, {"b": 1}, {}, {})]
    with Sampler(env := Together(scripts[0]), policies=NAMES, rollout_fragment_length=3) as sampler:
        with pytest.raises(tfrl.DataError, match="Nothing of this sample was kept"):
            sampler.train()
        assert (sampler.env_steps, sampler.fragments) == (0, {})
        env.script = scripts[1]
        assert brief(sampler.rows()["b"]) == [("b", 1, 1, 3, "")]
        assert [sampler.env_steps, *(int(each.timestep) for each in sampler.policies.values())] == [3] * 4


def test_masks_that_come_only_after_the_reset_are_obeyed_on_request():
    class Late(Together):
        def mask(self, agent):
            return super().mask(agent) if self.time else np.ones(3, np.int8)

        def info(self, agent):
            return super().info(agent) if self.time else {}

    script = [{"joins": ["a"], "turn": ["a"]}, *[{"turn": ["a"]}] * 30, {"terminated": ["a"]}]
    with pytest.warns(UserWarning, match="no agent's first info"):
        assert len(played(functools.partial(Late, masks="info"), script, action_mask_from_info=True)) == 31

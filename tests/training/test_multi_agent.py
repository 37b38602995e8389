"""Algorithms with several policies: who learns, self-play, the centralised critic, checkpoints and exports."""

import functools
import sys
import types

import gymnasium
import keras
import numpy as np
import pettingzoo
import pytest
import tensorflow as tf
from games import NAMES, Cues, Together, Turns, rows_of, taking_turns
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import OrderEnforcingWrapper
from probes import RAW, TINY, TINY_LSTM, assert_identical, box, differ

import tfrl
from tfrl.callbacks import EarlyStopping, Evaluate

SMALL = {"model": TINY, "seed": 0, "num_envs": 2, "rollout_fragment_length": 4, "compile": "graph"}
PPO = SMALL | {"num_epochs": 1}
REPLAY = SMALL | {"learning_starts": 0, "train_batch_size": 4, "training_intensity": 2.0, "replay_capacity": 500}
REPLAY |= {"min_sample_timesteps_per_reporting": 0}
APART = {"policies": ["a", "b"], "policy_mapping_fn": {"left_0": "a", "right_0": "b"}}
EAGER = {"compile": "eager"}


def states(algorithm):
    return {name: policy.get_state() for name, policy in algorithm.policies.items()}


def weights(policy):
    return policy.model.get_weights()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", PPO | {"model": TINY_LSTM, "centralized_critic": True}),
        ("VPG", {"model": TINY_LSTM, "seed": 0, "num_envs": 2, "num_episodes_per_train_batch": 2, "compile": "graph"}),
        ("DQN", REPLAY | {"n_step": 2, "prioritized_replay": True}),
        ("DDPG", REPLAY | {"model": TINY_LSTM}),
        ("TD3", REPLAY),
        ("SAC", REPLAY | {"policies": {"left": {}, "right": {"model": TINY_LSTM}}}),
    ],
)
def test_each_algorithm_resumes_exactly_and_exports(name, settings, tmp_path):
    actions = box(1) if name in ("DDPG", "TD3", "SAC") else None
    env = functools.partial(Cues, 1, actions, wide=True, is_random=False)
    settings = settings | {"normalize_observations": True, "normalize_rewards": True}
    with getattr(tfrl, name)(env, **settings) as algorithm:
        first = {name: weights(policy) for name, policy in algorithm.policies.items()}
        algorithm.learn(8, progress=False).save(tmp_path / "saved")
        result = algorithm.train()
        assert all(differ(first[name], weights(algorithm.policies[name])) for name in ("left", "right"))
        assert all(np.isfinite(result["policies"][name]["learners"]["num_updates"]) for name in ("left", "right"))
        algorithm.export(tmp_path / "served")
    with tfrl.load(tmp_path / "saved", env) as resumed:
        assert resumed.train()["agents"] == result["agents"]
        assert (resumed.env_steps, resumed.iteration) == (algorithm.env_steps, algorithm.iteration)
        assert_identical(states(resumed), states(algorithm))
    served = tf.saved_model.load(str(tmp_path / "served" / "right"))
    serve, policy, obs = (
        served.signatures["serving_default"],
        algorithm.policies["right"],
        np.float32([[1, 1], [-1, 0]]),
    )
    state = served.signatures["initial_state"](batch_size=tf.constant(2)) if policy.is_recurrent else {}
    assert serve(obs=obs, **state)["actions"].numpy() == pytest.approx(policy.compute_actions(obs, explore=False)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("PPO", functools.partial(Cues, 1), {"model": TINY_LSTM, "lr": 0.02, "rollout_fragment_length": 16, "seed": 0}),
        ("DQN", Cues, REPLAY | {"lr": 0.02, "train_batch_size": 32, "training_intensity": 8.0}),
    ],
)
def test_separate_policies_learn_opposite_things(name, env, settings):
    with getattr(tfrl, name)(env, **APART, **settings) as algorithm:
        assert algorithm.learn(1500, progress=False).evaluate(20).agent_returns == {"left_0": 1, "right_0": 1}


@pytest.mark.parametrize("kind", [Turns, Together])
def test_n_step_sums_follow_an_agent_through_its_waits(kind):
    settings = REPLAY | {"n_step": 3, "gamma": 0.5, "rollout_fragment_length": 1, "learning_starts": 10**6}
    with tfrl.DQN(functools.partial(kind, masks=None), **settings | {"num_envs": 1}) as dqn:
        dqn.env_runner_group.sample(num_episodes=30)  # From here on it has as many lanes as it will need.
        dqn.env_runner_group.call_envs("journal")[0].clear()
        dqn.learn(120, progress=False)
        rows, (journal,) = dqn.replay.rows(), dqn.env_runner_group.call_envs("journal")
    wanted = {}
    for own in (rows_of(journal, agent) for agent in NAMES):
        for first in range(len(own)):
            steps = own[first : first + 3]
            steps = steps[: next((index + 1 for index, row in enumerate(steps) if row[4] or row[5]), 3)]
            wanted[own[first][0]] = sum(0.5**i * row[2] for i, row in enumerate(steps)), steps[-1][3], 0.5 ** len(steps)
    found = zip(rows["obs"], rows["rewards"], rows["new_obs"], rows["discounts"], strict=True)
    found = {tuple(obs): (reward, tuple(new_obs), discount) for obs, reward, new_obs, discount in found}
    assert len(wanted) - 6 <= len(found) == len(rows["rewards"])
    assert found == {key: wanted[key] for key in found}


def test_updates_are_owed_for_steps_of_the_environment():
    script = taking_turns({}, {}, {}, {})
    settings = REPLAY | {"policies": NAMES, "num_envs": 1, "rollout_fragment_length": 1, "training_intensity": 4.0}
    with tfrl.DQN(lambda: Turns(script), **settings) as dqn:
        for _ in range(8):
            result = dqn.train()
    counts = {name: own["learners"]["num_updates_lifetime"] for name, own in result["policies"].items()}
    assert counts == {"a": 8, "b": 6, "c": 0}  # Each episode's first step comes before b's first turn.
    assert [result["policies"][name]["replay"]["size"] for name in NAMES] == [4, 4, 0]


@pytest.mark.medium
def test_a_value_is_bootstrapped_from_a_last_observation_whose_mask_is_empty():
    script = [{"joins": ["a"], "turn": ["a"]}, {"truncated": ["a"], "rewards": {"a": 1}}]
    with tfrl.DQN(lambda: Turns(script), **REPLAY | {"gamma": 0.5}) as dqn:
        assert 0 < dqn.train()["learners"]["td_error_mean"] < 100


def test_a_loop_of_ones_own_gets_a_replay_for_each_policy():
    class Own(tfrl.Algorithm):
        config_class, policy_class = tfrl.DQNConfig, tfrl.DQNPolicy

        def __init__(self, *args, **settings):
            super().__init__(*args, **settings)
            self.replay, self.seen = tfrl.ReplayBuffer(100), []

        def training_step(self):
            for _ in range(2):
                batch = self.env_runner_group.sample()
                self.replay.add({name: batch[name] for name in ("obs", "rewards")})
            self.calls = getattr(self, "calls", 0) + 1
            self.seen.append((self.config.gamma, self.replay.rows()["obs"].shape, self.calls, self.env_steps))

    with Own(lambda: Cues(wide=True), **SMALL, policies={"left": {"gamma": 0.5}, "right": None}) as own:
        own.learn(32, progress=False)
    assert own.seen == [(0.5, (16, 1), 1, 16), (0.99, (16, 2), 1, 16), (0.5, (32, 1), 2, 32), (0.99, (32, 2), 2, 32)]


class TestSelfPlay:
    @pytest.fixture(scope="class")
    def run(self, tmp_path_factory):
        pool, played = ["main"], []

        class Pool(tfrl.callbacks.Callback):
            def on_episode_end(self, algorithm, episode):
                played.append(episode.policy_ids["right_0"])
                if len(played) == 8:
                    pool.append("frozen")
                    algorithm.add_policy("frozen", copy_of="main")

        def mapping(agent, episode):
            return "main" if agent == "left_0" else pool[episode % len(pool)]

        settings = PPO | {"normalize_observations": True, "lr": [[0, 0.01], [100, 0]]}
        ppo = tfrl.PPO(Cues, policies=["main"], policy_mapping_fn=mapping, **settings)
        copied = ppo.learn(8, callbacks=(callback := Pool()), progress=False).policies["main"].get_weights()
        ppo.add_policy("random", policy_class=tfrl.RandomPolicy)
        ppo.add_policy("rival", copy_of="main", train=True, lr=0.5)
        ppo.learn(16, callbacks=callback, progress=False).save(path := tmp_path_factory.mktemp("run") / "saved")
        yield types.SimpleNamespace(ppo=ppo, copied=copied, played=played, path=path, mapping=mapping)
        ppo.close()

    def test_a_copy_stays_as_it_was_also_after_a_resume(self, run):
        assert run.played == ["main"] * 8 + ["main", "frozen"] * 8
        assert_identical(run.ppo.policies["frozen"].get_weights(), run.copied)
        assert differ(weights(run.ppo.policies["frozen"]), weights(run.ppo.policies["main"]))
        with tfrl.load(run.path, Cues, policy_mapping_fn=run.mapping, clip_param=0.1) as resumed:
            assert list(resumed.policies) == ["main", "frozen", "random", "rival"]
            assert (resumed.policies["rival"].config.lr, resumed.policies["rival"].config.clip_param) == (0.5, 0.1)
            assert_identical(weights(resumed.policies["main"]), weights(run.ppo.policies["main"]))
            resumed.train()
            assert_identical(resumed.policies["frozen"].get_weights(), run.copied)

    def test_one_policy_is_picked_by_its_id(self, run):
        assert_identical(tfrl.load_policy(run.path, policy_id="frozen").get_weights(), run.copied)
        for given, message in ((None, "several policies.*policy_id="), ("frozn", "Did you mean 'frozen'")):
            with pytest.raises(tfrl.CheckpointError, match=message):
                tfrl.load_policy(run.path, policy_id=given)
        with pytest.raises(tfrl.ConfigError, match="several policies.*`policies`"):
            run.ppo.policy  # noqa: B018
        with pytest.raises(tfrl.CheckpointError, match="Pass policy_mapping_fn="):
            tfrl.load(run.path, Cues)

    def test_a_random_opponent_is_random_in_evaluation_and_repeats_with_the_seed(self, run):
        before, evaluate = states(run.ppo), functools.partial(run.ppo.evaluate, 300)
        first, again = (evaluate(policy_mapping_fn=lambda agent, episode: "random") for _ in range(2))
        assert first == again
        assert first.mean_return == pytest.approx(0.5, abs=0.08)
        assert_identical(states(run.ppo), before)
        obs = np.ones((2000, 1), np.float32)
        assert run.ppo.policies["random"].compute_actions(obs)[0].mean() == pytest.approx(0.5, abs=0.05)

    @pytest.mark.parametrize(
        ("name", "settings", "message"),
        [
            ("main", {}, "twice"),
            ("../up", {}, "folder"),
            ("new", {"copy_of": "mian"}, "Did you mean 'main'"),
            ("new", {"num_envs": 3}, "all policies at once"),
            ("new", {"policy_class": tfrl.RandomPolicy, "train": True}, "cannot be trained"),
            ("new", {"centralized_critic": True}, "none of the first"),
        ],
    )
    def test_a_refused_policy_is_not_added(self, run, name, settings, message):
        with pytest.raises(tfrl.ConfigError, match=message):
            run.ppo.add_policy(name, **settings)
        assert len(run.ppo.policies) == 4


class TestZeroSum:
    game = functools.partial(Turns, taking_turns({}, {"a": 2, "b": -2}))

    @pytest.mark.parametrize("evaluates", [True, False])
    def test_callbacks_go_by_the_learners_return(self, evaluates, tmp_path):
        callbacks = [Evaluate(8, 2, best_path=tmp_path / "best")] * evaluates + [EarlyStopping(2)]
        with tfrl.PPO(self.game, policies=NAMES, policies_to_train=["a"], **PPO | EAGER) as ppo:
            assert ppo.learn(24, callbacks=callbacks, progress=False).env_steps == 8
            assert ppo.metrics.peek(("evaluation", "best_return_mean"), None) == (2 if evaluates else None)

    def test_they_refuse_a_return_that_is_always_zero(self, tmp_path):
        with tfrl.PPO(self.game, **PPO | EAGER) as ppo:
            for callback in (Evaluate(8, 2, best_path=tmp_path / "best"), EarlyStopping(patience=8)):
                with pytest.raises(tfrl.ConfigError, match="always 0 here.*fixed opponent"):
                    ppo.learn(8, callbacks=callback, progress=False)
            allowed = [Evaluate(8, 2), EarlyStopping(2, key=("agents", "a", "episode_return_mean"))]
            assert ppo.learn(24, callbacks=allowed, progress=False).env_steps == 24


def test_only_the_policies_to_train_move_and_each_has_its_own_settings(tmp_path):
    own = {"a": {"lr": 0.1, "model": {"fcnet_activation": "relu"}}, "b": (None, box(1), None, {"gamma": 0.5})}
    own["c"] = {"policy_class": tfrl.RandomPolicy}
    config = tfrl.PPOConfig().environment(Cues).training(**PPO | EAGER)
    with config.multi_agent(
        **APART | {"policies": own}, policies_to_train={"a"}, count_steps_by="env_steps"
    ).build() as ppo:
        a, b, _ = ppo.policies.values()
        assert (a.config.lr, b.config.lr, a.config.gamma, b.config.gamma) == (0.1, 3e-4, 0.99, 0.5)
        assert [a.config.model[key] for key in ("fcnet_hiddens", "fcnet_activation")] == [[8], "relu"]
        before, result = (a.get_weights(), b.get_weights()), ppo.train()
        assert differ(before[0], a.get_weights())
        assert_identical(before[1], b.get_weights())
        assert result["learners"]["lr"] == pytest.approx(0.1)
        assert result["policies"]["b"] == result["agents"]["right_0"]
        ppo.save(tmp_path / "saved")
    with tfrl.load(tmp_path / "saved", Cues, policies_to_train=["b"]) as resumed:
        assert isinstance(resumed.policies["c"], tfrl.RandomPolicy)
        assert "learners" not in resumed.metrics.peek()
        assert resumed.train()["training_iteration"] == 2
        assert_identical(resumed.policies["a"].get_weights(), a.get_weights())
        assert differ(weights(resumed.policies["b"]), weights(b))


def test_a_policy_keeps_the_defaults_of_its_own_class_on_resuming(tmp_path):
    bold = tfrl.PPOPolicy.with_updates("Bold", get_default_config=lambda: {"clip_param": 0.7, "boldness": 1.0})
    with tfrl.PPO(Cues, **PPO, **APART | {"policies": {"a": {}, "b": {"policy_class": bold}}}) as ppo:
        ppo.add_policy("c", policy_class=bold, boldness=2.0)
        ppo.save(tmp_path / "saved")
    with tfrl.load(tmp_path / "saved", Cues, gamma=0.5) as resumed:
        found = [(each.config.clip_param, each.config.get("boldness")) for each in resumed.policies.values()]
        assert found == [(0.2, None), (0.7, 1.0), (0.7, 2.0)]
        assert {each.config.gamma for each in resumed.policies.values()} == {0.5}
        resumed.save(tmp_path / "again")
    with tfrl.load(tmp_path / "again", Cues, clip_param=0.3) as again:  # Nobody chose 0.7, so it gives way.
        assert {each.config.clip_param for each in again.policies.values()} == {0.3}


def test_a_frozen_policy_may_not_share_what_another_learns():
    model = keras.Sequential([keras.layers.Dense(2)])
    with tfrl.VPG(Cues, policy_class=tfrl.VPGPolicy.with_updates(make_model=lambda *_: model)) as vpg:
        for settings in ({"copy_of": "default_policy"}, {}):
            with pytest.raises(tfrl.ConfigError, match="'frozen' would change with 'default_policy'"):
                vpg.add_policy("frozen", **settings)
        with pytest.raises(tfrl.ConfigError, match="'lft', which is no agent"):
            vpg.evaluate(policy_mapping_fn={"lft": "default_policy"})


def test_policies_that_ask_for_different_samples_are_refused():
    class Own(tfrl.PPO):
        def training_step(self):
            self.env_runner_group.sample(num_episodes=self.config.num_epochs)

    with (
        Own(Cues, **PPO | EAGER, **APART | {"policies": {"a": {}, "b": {"num_epochs": 3}}}) as own,
        pytest.raises(tfrl.ConfigError, match="'b' asks for 3 episodes where another asked for 1"),
    ):
        own.train()


@pytest.mark.parametrize(("ids", "names"), [(["red/0", "car 1"], ["red", "car"]), ([0, 1], ["0", "1"])])
def test_any_ids_name_policies_and_are_saved_in_a_mapping(ids, names, tmp_path):
    env = functools.partial(type("Renamed", (Cues,), {"possible_agents": ids}), wide=True)
    with tfrl.PPO(env, **PPO | EAGER) as ppo:
        ppo.add_policy("copy", copy_of=names[1], policy_mapping_fn=dict(zip(ids, (names[0], "copy"), strict=True)))
        ppo.save(tmp_path / "saved")
    with tfrl.load(tmp_path / "saved", env) as resumed:
        assert resumed.evaluate(1).episodes[0].policy_ids == {ids[0]: names[0], ids[1]: "copy"}


def test_generated_agents_get_the_policy_that_has_their_spaces():
    class Generated(ParallelEnv):
        observation_space, action_space, observe, step = (
            Cues.observation_space,
            Cues.action_space,
            Cues.observe,
            Cues.step,
        )

        def __init__(self):
            vars(self).update(vars(Cues()), count=0)

        def reset(self, seed=None, options=None):
            self.count += 1
            self.widths = {f"left_{self.count}": 1, f"right_{self.count}": 2}
            return Cues.reset(self, seed)

    with tfrl.PPO(Generated, **PPO | EAGER) as ppo:
        result = ppo.train()
    assert [result["policies"][name]["learners"]["count"] for name in ("left", "right")] == [8, 8]


class TestCentralisedCritic:
    @pytest.mark.parametrize("kind", [Turns, Together])
    @pytest.mark.parametrize("with_state", [True, False])
    def test_advantages_come_from_the_state_at_each_turn(self, kind, with_state):
        script = taking_turns({"a": 1}, {"a": 2}, {}, {"a": 4})
        script[-1] |= {"terminated": ["b"], "truncated": ["a"]}
        settings = PPO | EAGER | RAW | {"num_envs": 1, "gamma": 0.5, "lambda_": 0.5, "centralized_critic": True}
        with tfrl.PPO(lambda: kind(script, with_state=with_state), **settings) as ppo:
            rows = ppo.env_runner_group.sample().rows(slice(2))  # Those of a, which acts at steps 0 and 2.
        values = []
        for step in (0, 2, 4):
            a, b, _ = (np.float32([[0, step, index, rows["obs"]["observation"][0, 3]]]) for index in range(3))
            seen = ({"observation": a}, {"observation": b}, {"observation": 0 * a}, np.float32([[1, 1, 0]]))
            batch = {"obs": {"observation": a}, "global_state": np.float32([[0, step]]) if with_state else seen}
            values.append(float(ppo.policy.model.compute_values(batch)[0]))
        errors = np.array([3, 4]) + 0.5 * np.array(values[1:]) - values[:2]
        assert rows["advantages"] == pytest.approx([errors[0] + 0.25 * errors[1], errors[1]], rel=1e-5)

    @pytest.mark.medium
    @pytest.mark.parametrize("is_central", [True, False])
    def test_it_explains_what_only_the_state_shows(self, is_central):
        settings = {"lr": 0.02, "rollout_fragment_length": 16, "normalize_rewards": True, "seed": 0}
        with tfrl.PPO(lambda: Cues(hidden=10), model=TINY, centralized_critic=is_central, **settings) as ppo:
            explained = ppo.learn(500, progress=False).train()["learners"]["vf_explained_var"]
        assert explained > 0.9 if is_central else explained < 0.1

    @pytest.mark.parametrize("kind", [Turns, Together])
    def test_a_state_that_fails_once_an_agent_is_gone_gives_way_to_the_last(self, kind):
        class Fragile(kind):
            fails_at = 2

            def state(self):
                return super().state() if self.time < self.fails_at else None.position

        script = [{"joins": ["a", "b"], "turn": ["a"]}, {"turn": ["b"]}, {"terminated": ["a"], "turn": ["b"]}]
        env = Fragile([*script, {"truncated": ["b"]}], with_state=True)
        with tfrl.PPO(env, **PPO | EAGER | {"num_envs": 1}, centralized_critic=True) as ppo:
            rows = ppo.env_runner_group.sample(num_episodes=2)
            assert rows["new_global_state"].tolist() == [[0, 1], [1, 1], [0, 1], [0, 1], [1, 1], [1, 1]]
            env.fails_at = 1  # With all agents there, it is a fault of the environment's.
            with pytest.raises(AttributeError, match="position"):
                ppo.train()

    @pytest.mark.parametrize("wrap", [lambda env: env, OrderEnforcingWrapper])
    def test_a_state_that_is_no_method_gives_way_to_all_observations(self, wrap):
        env = Turns(taking_turns({}, {}), masks=None)
        env.state = {"a": "rock"}
        with tfrl.PPO(wrap(env), **PPO | EAGER | {"num_envs": 1}, centralized_critic=True) as ppo:
            *seen, present = ppo.env_runner_group.sample(num_episodes=1)["global_state"]
        assert ([each[:, 2].tolist() for each in seen], present[0].tolist()) == ([[0, 0], [1, 1], [0, 0]], [1, 1, 0])

    @pytest.mark.slow
    @pytest.mark.parametrize("kind", ["parallel", "aec"])
    def test_it_trains_on_rock_paper_scissors(self, kind):
        env = functools.partial(pettingzoo.make, kind, "classic/rps-v2", max_cycles=2)
        with tfrl.PPO(env, **PPO, centralized_critic=True) as ppo:
            result = ppo.train()
        assert result["env_runners"]["num_episodes"] >= 2 and result["learners"]["grad_norm"] > 0

    def test_the_state_is_normalised_too(self):
        settings = PPO | EAGER | {"centralized_critic": True, "normalize_observations": True}
        with tfrl.PPO(lambda: Turns(taking_turns({}, {}, {}, {}), with_state=True), **settings) as ppo:
            ppo.train()
        encoded = ppo.policy.codec.encode({"global_state": np.float32([[0, 1.5], [0, 3]])})["global_state"]
        assert encoded[:, 1].numpy() == pytest.approx([0, 1.5 / np.std([0, 1, 2, 3])], abs=1e-3)

    @pytest.mark.parametrize("reads", ["global_state", "obs"])
    def test_a_model_of_ones_own_reads_the_state_or_is_refused(self, reads):
        class Own(tfrl.RLModule):
            def __init__(self):
                super().__init__()
                self.actor, self.critic = keras.layers.Dense(2), keras.layers.Dense(1)

            def forward_train(self, batch):
                return {"action_dist_inputs": self.actor(batch["obs"])}

            def compute_values(self, batch):
                return self.critic(batch[reads])

        own = tfrl.PPOPolicy.with_updates(make_model=lambda *_: Own())
        make = functools.partial(tfrl.PPO, Cues, policy_class=own, centralized_critic=True, num_epochs=1, **EAGER)
        if reads == "obs":
            with pytest.raises(tfrl.ConfigError, match="values of Own do not use the state"):
                make()
        else:
            with make(rollout_fragment_length=2) as ppo:
                before = ppo.policy.model.critic.get_weights()
                ppo.train()
                assert differ(before, ppo.policy.model.critic.get_weights())


@pytest.mark.parametrize(
    ("name", "env", "settings", "message"),
    [
        ("PPO", "CartPole-v1", {"policies": ["a"]}, "policies is for several agents"),
        ("PPO", "CartPole-v1", {"centralized_critic": True}, "centralized_critic is for several agents"),
        ("DQN", Cues, {"centralized_critic": True}, "no field 'centralized_critic'"),
        ("DQN", Cues, {"hindsight": True}, "hindsight is for one agent"),
        ("APPO", Cues, {}, "not sampled asynchronously"),
        ("LinUCB", Cues, {}, "PettingZoo environment"),
        ("ApexDQN", Cues, {}, "PettingZoo environment"),
        ("PPO", Cues, {"policies": ["a", "b"]}, "Say in policy_mapping_fn"),
        ("PPO", Cues, {"policies": "a"}, "must be a list"),
        ("PPO", Cues, {"policies_to_train": ["a"]}, "'a', which is no policy"),
        ("PPO", Cues, {"policy_mapping_fn": lambda agent: "a"}, r"must take \(agent_id, episode\)"),
        ("PPO", Cues, {"policy_mapping_fn": {"left_0": "a"}}, "no policy for 'right_0'"),
        ("PPO", Cues, {"policy_mapping_fn": {"lft": "a"}}, "'lft', which is no agent"),
        ("PPO", Cues, {"policies": ["a"], "policy_mapping_fn": lambda *_: "b"}, "gives 'b' for 'left_0' in episode 0"),
        ("PPO", Cues, {"policies": {"a": {"num_envs_per_worker": 2}}}, "num_envs holds for all"),
        ("PPO", Cues, {"policies": {"a": {"lr_": 2}}}, "no field 'lr_'"),
        ("PPO", Cues, {"policies": {"a": {"action_space": box(5)}}}, "which no agent has"),
        ("PPO", Cues, {"gym_env_vectorize_mode": "async"}, "set num_env_runners"),
        ("PPO", Cues(), {"num_envs": 2}, "holds 1"),
        ("PPO", "games:wide_cues", {"policies": ["a"]}, "observation_space of 'right_0'.*different policies"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, env, settings, message):
    with pytest.raises(tfrl.TfrlError, match=message):
        getattr(tfrl, name)(env, **settings, **EAGER).train()


def test_an_environment_object_is_shared_with_evaluation_and_left_open():
    env = Cues()
    env.close = lambda: pytest.fail("it is the user's to close")
    with tfrl.PPO(env, **{key: PPO[key] for key in PPO.keys() - {"num_envs"}} | EAGER) as ppo:
        assert len(ppo.learn(4, progress=False).evaluate(3).returns) == 3
        assert ppo.train()["env_runners"]["num_episodes_lifetime"] == 8
        assert ppo.policies == {"default_policy": ppo.policy}


def test_a_callable_is_named_by_its_module_but_never_by_a_checkpoint(tmp_path, monkeypatch):
    module = types.ModuleType("makers")
    module.game, module.Both = Cues, lambda: pytest.fail("the id wins")
    monkeypatch.setitem(sys.modules, "makers", module)
    monkeypatch.setitem(gymnasium.registry, "Both", gymnasium.envs.registration.EnvSpec("Both", "probes:Counter"))
    tfrl.PPO("makers:Both", **PPO).close()
    with tfrl.PPO("makers:game", **PPO, env_config={"delay": 2}) as ppo:
        ppo.save(tmp_path / "saved")
    with pytest.raises(tfrl.CheckpointError, match="calls nothing.*pass env='makers:game'"):
        tfrl.load(tmp_path / "saved")
    with tfrl.load(tmp_path / "saved", "makers:game") as resumed:
        assert resumed.env_runner_group.call_envs("delay") == [2, 2]
    with pytest.raises(tfrl.ConfigError, match="for several agents"):
        tfrl.load(tmp_path / "saved", "CartPole-v1")


def test_a_save_from_one_policys_callback_is_of_the_whole_run(tmp_path):
    class Saving(tfrl.callbacks.Callback):
        def on_sample(self, algorithm, fragment):
            algorithm.save(tmp_path / "through its view")
            ppo.save(tmp_path / "whole")

    env = functools.partial(Cues, 1, is_random=False)
    with tfrl.PPO(env, config=tfrl.PPOConfig().callbacks(EarlyStopping(patience=999)), **PPO | APART) as ppo:
        ppo.learn(16, callbacks=[Saving()], progress=False)
    seen, whole = (tfrl.load(tmp_path / name, env) for name in ("through its view", "whole"))
    assert type(seen) is tfrl.PPO and len(seen.policies) == 2
    assert [type(each) for each in seen.config.attached_callbacks["own"]] == [EarlyStopping]
    np.testing.assert_equal(seen.metrics.peek(), whole.metrics.peek())
    assert_identical(states(seen), states(whole))

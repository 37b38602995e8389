"""`constraints`: what reaches the loss and replay, how the multipliers move, and that the greedy policy is bound."""

import copy

import gymnasium
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from features import make
from games import Alone
from live_support import Clock
from probes import RAW, TINY, TINY_LSTM, Counter, assert_identical, box

import tfrl
from tfrl.callbacks import EarlyStopping, Evaluate
from tfrl.codec.pid_rule import Pace, PidRule
from tfrl.graph.variables import Variables
from tfrl.training.evaluation import Evaluation
from tfrl.training.limits import Limit

QUIET = {"model": TINY, "seed": 0, "compile": "graph", "learning_starts": 10**6, "replay_capacity": 500}
QUIET |= {"min_sample_timesteps_per_reporting": 0}
LIMITS = {"constraints": {"step": 1.5}}  # A `Counter` gives its step in the episode.


@pytest.mark.parametrize("model", [TINY, TINY_LSTM], ids=["rows", "sequences"])
@pytest.mark.parametrize("gamma", [0.5, 1.0])
def test_replay_keeps_raw_costs_and_a_loss_pays_for_each_step_summed(model, gamma):
    settings = QUIET | RAW | LIMITS | {"model": model, "n_step": 2, "gamma": gamma}
    dqn = tfrl.DQN(lambda: Counter(rewards=(1.0, 2.0, 7.0)), **settings).learn(30, progress=False)
    constraints, rows = dqn.policy.codec.constraints, dqn.replay.sample(64)
    step = rows["obs"][..., 0].astype(int)
    rewards, costs, steps = (
        np.array([a + gamma * b, b + gamma * c, c])[step] for a, b, c in ((1, 2, 7), (1, 2, 3), (1, 1, 1))
    )
    assert_identical([rows["rewards"], rows["costs"]["step"], rows["cost_steps"]], [rewards, costs, steps])
    constraints.rule.weights.assign([0.5])
    (multiplier,) = constraints.multipliers().numpy()
    assert multiplier > 0
    np.testing.assert_allclose(
        dqn.policy.codec.encode(rows)["rewards"], rewards - multiplier * (costs - 1.5 * steps), 1e-5
    )


@pytest.mark.parametrize("normalize", ["auto", True])
def test_normalised_values_read_back_as_the_users_rewards_less_the_price_of_the_costs(normalize):
    settings = QUIET | LIMITS | {"gamma": 0.5, "n_step": 1, "normalize_rewards": normalize}
    dqn = tfrl.DQN(lambda: Counter(rewards=(1e3, 2e3, 7e3)), **settings).learn(30, progress=False)
    codec, rows, discounts = dqn.policy.codec, dqn.replay.rows().rows(slice(3)), 0.5 ** np.arange(3)
    codec.constraints.rule.weights.assign([3.0])
    seen = codec.encode_rewards(rows)
    priced = rows["rewards"] - codec.constraints.multipliers().numpy() * (rows["costs"]["step"] - 1.5)
    assert codec.decode_values(discounts @ seen.numpy()).numpy() == pytest.approx(discounts @ priced, rel=1e-4)
    np.testing.assert_allclose(codec.decode_rewards(seen, rows), rows["rewards"], rtol=1e-4)
    codec.constraints.rule.weights.assign([1e6])
    assert np.abs(codec.encode_rewards(rows)).max() < 2


def test_without_constraints_columns_of_these_names_are_a_users_own():
    def postprocess_fn(policy, fragment):
        return {"costs": fragment["rewards"], "is_greedy": fragment["loss_mask"]}

    dqn = tfrl.DQN(
        Counter, policy_class=tfrl.DQNPolicy.with_updates(postprocess_fn=postprocess_fn), n_step=2, **QUIET, **RAW
    )
    rows = dqn.learn(3, progress=False).replay.rows()
    assert rows["costs"].tolist() == [1, 1, 1] and rows["rewards"][0] > 1
    ppo = tfrl.PPO(Counter, model=TINY, compile="eager", num_envs=1, rollout_fragment_length=6)
    batch = ppo.env_runner_group.sample()
    assert_identical(
        *(ppo.policy.compute_gradients({**batch, **more})[0] for more in ({}, {"is_greedy": np.ones(6, bool)}))
    )


def test_hindsight_changes_goals_and_sums_the_real_costs():
    with make("DQN", {"hindsight", "constraints", "n steps"}, learning_starts=10**6, gamma=0.5) as dqn:
        rows, stored = dqn.learn(40, progress=False).replay.sample(64), dqn.replay.rows()
    wear, is_last = np.append(stored["costs"]["wear"], 0), stored["truncateds"][ids := rows["row_ids"]]
    np.testing.assert_allclose(rows["costs"]["wear"], wear[ids] + 0.5 * wear[ids + 1] * ~is_last)
    assert (rows["obs"]["desired_goal"] < 50).any()


def control(cost_at, limits, lags=20, unit=1.0, shift=0.0):
    """The weights [lags x 8, K] that the rule gives a policy whose mean costs follow them with a delay."""
    rule, rng = PidRule(np.array(limits) * unit + shift, Pace(1.0, 0, True), Variables().add), np.random.default_rng(0)
    observe, followed, found = tf.function(rule.observe), np.zeros(len(limits)), []
    for _ in range(lags * 8):
        followed += 0.2 * (rule.weights.numpy() - followed)
        is_greedy = rng.random(250) < 0.5
        costs = np.where(is_greedy[:, None], cost_at(followed) * rng.exponential(size=(250, len(limits))), 50.0)
        observe(costs * unit + shift, np.ones(250, bool), is_greedy, tf.constant(1, tf.int64))
        found.append(rule.weights.numpy())
    return np.array(found), rule


@pytest.mark.parametrize("needed", [0.05, 2.0])
def test_the_rule_finds_small_and_large_weights_from_the_greedy_steps_alone(needed):
    weights, _ = control(lambda weights: 4 / (1 + 3 * weights / needed), [1.0], 40)
    assert needed < weights[-80:].mean() < 1.4 * needed


def test_two_limits_are_found_at_once_and_a_slack_one_gets_no_weight():
    weights, rule = control(lambda weights: 4 / (1 + 3 * weights / [0.1, 0.5, 1]), [1.0, 1.0, 9.0], 40)
    np.testing.assert_allclose(weights[-80:, :2].mean(0), [0.11, 0.55], rtol=0.2)
    assert not weights[:, 2].any() and rule.greedy_share == 0.5


def test_the_rule_is_indifferent_to_units():
    plain, other = (
        control(lambda weights: 4 / (1 + weights), [2.0], 8, *units)[0] for units in ((1, 0), (1e-7, -3e-5))
    )
    np.testing.assert_allclose(plain, other, rtol=1e-6)


def test_a_limit_out_of_reach_has_a_bounded_weight_and_an_idle_one_few_greedy_steps():
    weights, rule = control(lambda weights: 4.0, [0.0])
    assert weights[-1] == pytest.approx(20) and rule.are_out_of_reach()
    assert control(lambda weights: 4.0, [9.0], 2)[1].greedy_share == 1 / 16


def test_a_limit_of_zero_is_kept_without_a_weight_that_rises_for_ever():
    weights, rule = control(lambda weights: 1.0 * (weights < 0.1), [0.0], 40)
    assert 0.1 < weights[-1] < 5 and weights[-1] == pytest.approx(weights[-80], rel=0.01)
    assert not rule.are_out_of_reach()


@pytest.mark.medium
def test_whole_episodes_are_greedy_and_ppo_learns_nothing_from_them():
    settings = {
        "model": TINY,
        "seed": 0,
        "compile": "graph",
        "lr": 0.0,
        "num_epochs": 1,
        "rollout_fragment_length": 120,
    }
    ppo = tfrl.PPO(lambda: Counter(action_space=box(1)), **settings, **LIMITS, normalize_observations=False)
    batch = ppo.env_runner_group.sample()
    by_episode, best = batch["is_greedy"].reshape(-1, 3), ppo.policy.compute_actions(batch["obs"], explore=False)[0]
    assert (by_episode == by_episode[:, :1]).all() and by_episode.mean() == pytest.approx(0.25, abs=0.08)
    np.testing.assert_array_equal(np.isclose(batch["actions"], best, atol=1e-6)[:, 0], batch["is_greedy"])
    with_them, without = (ppo.policy.compute_gradients(each)[0] for each in (batch, batch.rows(~batch["is_greedy"])))
    for first, second in zip(with_them, without, strict=True):
        np.testing.assert_allclose(first, second, atol=1e-5)


def test_an_endless_episode_has_greedy_stretches():
    settings = QUIET | LIMITS | {"learning_starts": 0, "training_intensity": 1e-6, "exploration_config": {"epsilon": 1}}
    dqn = tfrl.DQN(lambda: Counter(lengths=[10**6]), **settings)
    fragment = dqn.env_runner_group.sample_fragment(num_steps=3000)
    stretches = fragment["is_greedy"].reshape(-1, 200)
    assert (stretches == stretches[:, :1]).all() and 0 < stretches.mean() < 1
    np.testing.assert_allclose(fragment["action_prob"], np.where(fragment["is_greedy"], 1, 0.5))


class Spoilt(Counter):
    def __init__(self, info):
        super().__init__()
        self.info = info

    def step(self, action):
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Spoilt({"steps": 1}), "no 'step'.*Did you mean 'steps'"),
        (lambda: Spoilt({}), "no 'step'"),
        (lambda: Spoilt({"step": np.nan}), "finite"),
        (lambda: Spoilt({"step": [1, 2]}), "one finite number"),
        (lambda: Spoilt({"step": "3"}), "one finite number"),
        ("tfrl/CartPole-v1", "info"),
    ],
)
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_missing_or_bad_cost_is_an_error_before_anything_is_counted(name, env, message):
    algorithm = getattr(tfrl, name)(env, model=TINY, compile="eager", num_envs=1, rollout_fragment_length=1, **LIMITS)
    before = algorithm.policy.get_weights()
    with pytest.raises(tfrl.DataError, match=message):
        algorithm.train()
    assert algorithm.env_steps == 0
    assert_identical(algorithm.policy.get_weights(), before)


@pytest.mark.parametrize("given", [16.0, ["lost"], {"lost": "few"}, {"lost": np.inf}, {1: 2.0}])
def test_bad_limits(given):
    with pytest.raises(tfrl.ConfigError, match="constraints"):
        tfrl.PPOConfig(constraints=given)


def test_evaluate_has_the_mean_of_each_number_in_info():
    info = {"flag": np.True_, "one": np.float32([2.5]), "text": "no", "pair": [1, 2], "inner": {"a": 1}}
    info |= {"held": np.timedelta64(3, "D"), "hash": 10**400}
    info["tensor"] = type("Foreign", (), {"__array__": lambda self, *_, **__: float(None)})()
    assert tfrl.DQN(lambda: Spoilt(info), **QUIET).evaluate(2).info_means == {"flag": 1, "one": 2.5}
    for env in (lambda: Counter(lengths=[1, 4]), lambda: Alone(Counter(lengths=[1, 4]))):
        played = tfrl.DQN(env, **QUIET, **LIMITS).evaluate(2)
        assert played.info_means == {"step": 11 / 5} and not played.keeps_limits
        assert "2.2, ABOVE its limit of 1.5" in str(played)


class Scripted(Counter):
    """Earns and spends what it is told."""

    now = (0.0, 0.0)

    def step(self, action):
        return self.observe(), self.now[0], True, False, {"step": self.now[1]}


def test_the_best_checkpoint_keeps_its_limits_also_after_a_resume(tmp_path, monkeypatch):
    def kept_after(algorithm, *outcome):
        monkeypatch.setattr(Scripted, "now", outcome)
        callbacks = [Evaluate(1, 1, best_path=tmp_path / "best"), EarlyStopping(100)]
        algorithm.learn(64, callbacks=callbacks, progress=False)
        return tfrl.load(tmp_path / "best", Scripted).metrics.peek(("evaluation", "episode_return_mean"))

    dqn = tfrl.DQN(Scripted, **QUIET, **LIMITS)
    assert [kept_after(dqn, *each) for each in ((900.0, 5.0), (800.0, 2.0), (950.0, 3.0))] == [900, 800, 800]
    assert dqn.env_steps == 3 * 64  # No return that breaks a limit stops the run.
    dqn.save(tmp_path / "earlier")
    assert [kept_after(dqn, *each) for each in ((10.0, 1.5), (20.0, 0.0), (990.0, 1.6))] == [10, 20, 20]
    assert dqn.metrics.peek(("evaluation", "best_return_mean")) == 20
    assert kept_after(tfrl.load(tmp_path / "earlier", Scripted), 999.0, 1.51) == 20


def test_a_few_lucky_episodes_do_not_pass_for_keeping_a_limit(tmp_path, monkeypatch):
    def evaluate(episodes, *_, **__):
        asked.append(episodes)
        earned, few, many = outcomes[0]
        return Evaluation([earned], [1], limits=[Limit("step", few if episodes == 2 else many, 1.5)])

    dqn, asked, kept = tfrl.DQN(Scripted, **QUIET, **LIMITS), [], []
    monkeypatch.setattr(dqn, "evaluate", evaluate)
    outcomes = [(10.0, 1.0, 1.0), (90.0, 1.0, 2.0), (5.0, 1.0, 1.0), (95.0, 2.0, 1.0), (20.0, 0.0, 1.4)]
    while outcomes:
        dqn.learn(64, callbacks=Evaluate(64, 2, best_path=tmp_path / "best"), progress=False)
        kept.append(tfrl.load(tmp_path / "best", Scripted).metrics.peek(("evaluation", "episode_return_mean")))
        outcomes.pop(0)
    assert kept == [10, 10, 10, 10, 20]
    assert asked == [2, 20, 2, 20, 2, 2, 2, 20]


def test_a_resumed_run_keeps_its_multipliers_and_may_move_a_limit(tmp_path):
    settings = QUIET | LIMITS | {"learning_starts": 0, "training_intensity": 1e-6, "n_step": 1}
    dqn = tfrl.DQN(lambda: Counter(rewards=(1.0, 2.0)), **settings).learn(320, progress=False)
    figures = dqn.metrics.peek(("constraints", "step"))
    assert figures["multiplier"] > 0 and (figures["mean"], figures["limit"]) == pytest.approx((2, 1.5), abs=0.05)
    dqn.save(tmp_path)
    looser = tfrl.load(tmp_path, Counter, constraints={"step": 1.75})
    assert looser.policy.codec.constraints.multipliers().numpy() == pytest.approx([figures["multiplier"]])
    assert looser.train()["constraints"]["step"] == pytest.approx(figures | {"limit": 1.75}, abs=0.05)
    for other in (None, {"other": 1.5}):
        with pytest.raises(tfrl.CheckpointError, match="constraints"):
            tfrl.load(tmp_path, Counter, constraints=other)
    afresh = tfrl.load(tmp_path, Counter, constraints={"other": 1.5}, keep_replay=False)
    assert afresh.policy.codec.constraints.multipliers().numpy() == [0]


def test_data_brings_its_costs(tmp_path):
    table = pd.DataFrame({"x": [0.0, 1, 2], "a": [0, 1, 0], "r": 1.0, "kg": [1.0, 2, 4], "end": [False, False, True]})
    plain = {"table": table, "features": ["x"], "action": "a", "reward": "r", "terminated": "end"}
    with pytest.raises(tfrl.DataError, match=r"cost 'step'.*from_table"):
        tfrl.DQN(Counter, data=tfrl.Dataset.from_table(**plain), **QUIET, **LIMITS)
    tfrl.Dataset.from_table(**plain, costs={"step": "kg", "spare": "r"}).save(tmp_path)
    dqn = tfrl.DQN(Counter, data=tmp_path, n_step=2, gamma=0.5, **QUIET, **LIMITS)
    assert dqn.policy.codec.constraints.multipliers().numpy() == [0]
    rows = dqn.learn(3, progress=False).replay.rows()
    assert_identical(rows["costs"], {"step": np.float32([2, 4, 4, 2, 3.5, 3])})
    assert "costs" not in tfrl.DQN(Counter, data=tmp_path, **QUIET).learn(3, progress=False).replay.rows()


def test_a_policy_alone_reads_costs_from_infos():
    policy = tfrl.DQNPolicy(box(1), gymnasium.spaces.Discrete(2), {"model": TINY, "learning_starts": 0, **LIMITS})
    rows = {"obs": np.zeros((2, 1)), "new_obs": np.zeros((2, 1)), "actions": [0, 1], "rewards": [0.0, 1.0]}
    rows |= {"terminateds": [False, True]}
    seen = policy.observe(rows | {"infos": [{"step": 3}, {"step": 5}]})
    assert seen["costs"]["step"].tolist() == [3, 5] and policy.codec.constraints.multipliers() > 0
    assert policy.learn_on_batch(seen)["learner_stats"]["num_updates"] == 1
    with pytest.raises(tfrl.DataError, match="costs"):
        policy.learn_on_batch(rows)


def test_live_takes_costs_late_and_keeps_them(tmp_path):
    def learner():
        spaces = {"observation_space": box(1, low=0, high=9), "action_space": gymnasium.spaces.Discrete(2)}
        return tfrl.DQN(**spaces, n_step=2, gamma=0.5, **QUIET, **LIMITS)

    with tfrl.Live(learner(), tmp_path, wait=10, clock=(clock := Clock())) as live:
        ids = [live.act([step], episode="a").id for step in range(3)] + [live.record([3], 1, episode="a")]
        live.end("a", terminated=True)
        for costs, message in (
            (None, "must come with costs"),
            ({"stop": 1}, "no 'step'"),
            ({"step": np.nan}, "finite"),
        ):
            with pytest.raises(tfrl.DataError, match=message):
                live.reward(ids[0], 1.0, costs)
        with pytest.raises(tfrl.DataError, match="2 ids"):
            live.reward(ids[:2], [1.0, 1.0], {"step": [1.0]})
        live.reward(ids[1], 1.0, {"step": 99, "other": "text"})
        live.reward([ids[1], ids[0], ids[3]], [1.0] * 3, pd.DataFrame({"step": [2, 1, 8]}))
        np.testing.assert_equal(live.log()["cost_step"].tolist(), [1, 2, np.nan, 8])
    clock.now += 10
    with tfrl.Live(dqn := learner(), tmp_path, clock=clock) as live:
        assert live.learn()["constraints"]["step"]["mean"] == 8  # Of the one decision that did not explore.
        assert live.log()["cost_step"].tolist() == [1, 2, 0, 8]
    rows = dqn.replay.rows()
    assert dict(zip(rows["obs"][:, 0], rows["costs"]["step"], strict=True)) == {0: 2, 1: 2, 2: 4, 3: 8}


class Throttle(gymnasium.Env):
    """Two engines earn for their speed. One wears less if its speed varies, as it does while a policy explores."""

    observation_space, action_space = box(1), box(2, low=0, high=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {"wear": 1e-4 * np.sqrt(action[0]), "fuel": 1e4 * action[1], "noise": 1 + action.sum()}
        return np.zeros(1, np.float32), -1e3 * float(np.square(action - 1).sum()), False, False, info


def throttled(name, steps, **limits):
    env = gymnasium.wrappers.TimeLimit(Throttle(), 10)
    own = {"train_batch_size": 32} if name == "TD3" else {}
    return getattr(tfrl, name)(
        lambda: copy.deepcopy(env), model={"fcnet_hiddens": [16]}, seed=0, constraints=limits, **own
    ).learn(steps, progress=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The constraint")
@pytest.mark.parametrize(("name", "steps"), [("PPO", 300_000), ("TD3", 50_000)])
def test_two_limits_in_odd_units_bind_the_greedy_policy_beside_a_slack_one(name, steps):
    algorithm = throttled(name, steps, wear=0.8e-4, fuel=0.4e4, noise=9.0)
    means = algorithm.evaluate(1).info_means
    assert 0.85 < means["wear"] / 0.8e-4 < 1.02 and 0.85 < means["fuel"] / 0.4e4 < 1.02
    assert algorithm.metrics.peek(("constraints", "noise", "multiplier")) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("PPO", 150_000), ("TD3", 25_000)])
def test_a_limit_that_cannot_be_met_is_reported_and_gets_the_least_cost(name, steps):
    with pytest.warns(RuntimeWarning, match="constraint on 'noise' is not met"):
        algorithm = throttled(name, steps, noise=0.5)
    assert algorithm.evaluate(1).info_means["noise"] < 1.25
    assert all(np.isfinite(each).all() for each in algorithm.policy.get_state().values())


def test_a_live_takes_another_cost_in_a_new_folder_as_its_error_says(tmp_path):
    def play(live, costs):
        for _ in range(5):
            live.reward(live.act([0.5], episode=1), 1.0, costs=costs)
        live.learn()

    given = {"observation_space": box(1), "action_space": gymnasium.spaces.Discrete(2)} | QUIET
    both = {"step": 1.5, "wear": 1.0}
    with tfrl.Live(tfrl.DQN(**given, **LIMITS), tmp_path / "old") as live:
        play(live, {"step": 1})
        weights, steps = live.policy.model.get_weights(), len(live.log())
    with pytest.raises(tfrl.CheckpointError, match=r"cannot change constraints.*new folder.*tfrl\.load"):
        tfrl.Live(tfrl.DQN(**given, constraints=both), tmp_path / "old")
    dqn = tfrl.load(tmp_path / "old" / "checkpoint", keep_replay=False, constraints=both)
    before = dqn.env_steps
    with tfrl.Live(dqn, tmp_path / "new") as live:
        assert_identical(live.policy.model.get_weights(), weights)
        play(live, {"step": 1, "wear": 3})
    assert dqn.env_steps == 2 * before and 0 < before <= steps
    assert dqn.replay.sample(4)["costs"]["wear"].min() >= 3


def test_a_recording_keeps_the_costs_that_its_policy_limits_or_that_are_named():
    policy = tfrl.DQN(Counter, **QUIET, **LIMITS).policy
    for data in (tfrl.Dataset.record(policy, Counter, 6), tfrl.Dataset.record(None, Counter, 6, costs=["step"])):
        assert data.transitions()["costs"]["step"].tolist() == [1, 2, 3, 1, 2, 3]
        assert len(tfrl.DQN(Counter, data=data, **QUIET, **LIMITS).replay) == 6
    assert tfrl.Dataset.record(policy, Counter, 6, costs=[]).cost_names == []
    with pytest.raises(tfrl.DataError, match="Did you mean 'step'"):
        tfrl.Dataset.record(None, Counter, 6, costs=["steps"])

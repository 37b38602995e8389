"""What a runner records, at episode boundaries above all, and what it does with a faulty environment."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics
from probes import RAW, TINY, AnySpaces, Counter, assert_identical, box

import tfrl

QUICK = {"compile": "eager", "seed": 0, "model": TINY}


class ValueTable(tfrl.RLModule):
    """The value of step 0 is 100, of step 1 is 7, and of step 2 is 5."""

    def __init__(self):
        super().__init__()
        self.logits = self.add_weight(shape=(2,), initializer="zeros")

    def forward_train(self, batch):
        step = batch["obs"]
        return {"action_dist_inputs": 0 * step + self.logits, "vf_preds": 100 - 138.5 * step + 45.5 * step**2}


TablePolicy = tfrl.PPOPolicy.with_updates(make_model=lambda *_: ValueTable())


def in_mode(mode, *makers):
    """The environments in one of Gymnasium's autoreset modes, or, for None, one that tfrl resets itself."""
    return makers[0]() if mode is None else SyncVectorEnv(makers, autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_no_row_joins_two_episodes(mode):
    ppo = tfrl.PPO(in_mode(mode, Counter), **QUICK)
    batch = ppo.env_runner_group.sample(num_steps=12)
    assert batch["obs"][:, 0].tolist() == [0, 1, 2] * 4
    assert batch["new_obs"][:, 0].tolist() == [1, 2, 3] * 4
    assert batch["terminateds"].tolist() == [False, False, True] * 4
    assert batch["rewards"].tolist() == [1] * 12
    assert [info["step"] for info in batch["infos"]] == [1, 2, 3] * 4
    logged = ppo.metrics.peek("env_runners")
    assert (logged["num_episodes"], logged["episode_len_mean"], ppo.env_steps) == (4, 3, 12)
    assert ppo.evaluate(episodes=4).lengths == [3, 3, 3, 3]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_of_unequal_length_carry_over_between_samples(mode):
    ppo = tfrl.PPO(in_mode(mode, lambda: Counter([2]), lambda: Counter([5])), **QUICK)
    batch = tfrl.SampleBatch.concat([ppo.env_runner_group.sample(num_steps=4) for _ in range(6)])
    np.testing.assert_array_equal(batch["new_obs"], batch["obs"] + 1)
    assert ppo.env_steps == len(batch["rewards"])
    logged = ppo.metrics.peek("env_runners")
    assert (logged["episode_return_min"], logged["episode_return_max"]) == (2, 5)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(
    ("end", "targets"), [("truncated", [5.95, 5.5]), ("terminated", [1.9, 1.0]), ("both", [1.9, 1.0])]
)
def test_truncation_bootstraps_from_the_final_observation(mode, end, targets):
    env = in_mode(mode, lambda: Counter([2], end=end))
    ppo = tfrl.PPO(env, policy_class=TablePolicy, gamma=0.9, lambda_=1.0, compile="eager", **RAW)
    batch = ppo.env_runner_group.sample(num_steps=5)
    # The fifth step is cut off by the end of the sample, and bootstraps too.
    np.testing.assert_allclose(batch["value_targets"], [*targets, *targets, 1 + 0.9 * 7], atol=1e-4)
    np.testing.assert_allclose(batch["advantages"], batch["value_targets"] - [100, 7, 100, 7, 100], atol=1e-4)


def test_a_trajectory_made_by_hand_is_postprocessed_alike():
    policy = TablePolicy(Counter().observation_space, spaces.Discrete(2), {"gamma": 0.9, "lambda_": 1.0})
    steps = tfrl.SampleBatch(obs=[[0], [1]], new_obs=[[1], [2]], actions=[0, 1], rewards=[1, 1])
    for flag, targets in (("truncateds", [5.95, 5.5]), ("terminateds", [1.9, 1.0])):
        done = policy.postprocess_trajectory(tfrl.SampleBatch(steps, **{flag: [False, True]}))
        np.testing.assert_allclose(done["value_targets"], targets, atol=1e-4)


@pytest.mark.medium
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("count", [10, 2])
def test_exactly_so_many_whole_episodes(mode, count):
    maker = functools.partial(Counter, [2, 5, 3])
    vpg = tfrl.VPG(maker if mode is None else in_mode(mode, *[maker] * 3), num_envs=3, gamma=1.0, **QUICK | RAW)
    vpg.env_runner_group.sample(num_steps=3)  # This leaves episodes half done.
    for _ in range(2):
        before = vpg.env_steps
        batch = vpg.env_runner_group.sample(num_episodes=count)
        ends = np.flatnonzero(batch["terminateds"]) + 1
        assert len(ends) == count
        assert ends[-1] == len(batch["obs"]) == vpg.env_steps - before
        for start, end in zip([0, *ends], ends, strict=False):
            assert batch["obs"][start:end, 0].tolist() == list(range(end - start))
            assert batch["returns"][start:end].tolist() == list(range(end - start, 0, -1))
    assert vpg.metrics.peek(("env_runners", "num_episodes_lifetime")) == 2 * count


class EndAtEachLife(gymnasium.Wrapper):
    """Every step costs a life, which ends an episode for the learner while the game goes on."""

    over = True

    def reset(self, **settings):
        if self.over:
            self.obs, _ = self.env.reset(**settings)
        return self.obs, {}

    def step(self, action):
        self.obs, reward, self.over, truncated, info = self.env.step(action)
        return self.obs, reward, True, truncated, info


def game():
    return Counter([3], rewards=[4, 7, 1])


def shaped_game():
    return ClipReward(EndAtEachLife(RecordEpisodeStatistics(game())), -1, 1)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (game, {"clip_rewards": True}),
        (shaped_game, {}),
        (lambda: SyncVectorEnv([shaped_game]), {}),
        (lambda: SyncVectorEnv([shaped_game], autoreset_mode=AutoresetMode.SAME_STEP), {}),
    ],
    ids=["clipped by the config", "by wrappers", "in a vector", "in a same-step vector"],
)
def test_the_log_shows_the_true_score(env, settings):
    ppo = tfrl.PPO(env, num_envs=1, **settings, **QUICK)
    assert ppo.env_runner_group.sample(num_steps=3)["rewards"].tolist() == [1, 1, 1]
    logged = ppo.metrics.peek("env_runners")
    assert (logged["num_episodes"], logged["episode_return_mean"]) == (1, 12)
    assert ppo.evaluate(episodes=2).returns == [12, 12]


def test_normalised_rewards_stay_out_of_the_log():
    ppo = tfrl.PPO(game, num_envs=1, normalize_rewards=True, gamma=0.5, lambda_=1.0, **QUICK)
    batch = ppo.env_runner_group.sample(num_steps=6)
    assert batch["rewards"].tolist() == [4, 7, 1] * 2
    assert ppo.metrics.peek(("env_runners", "episode_return_mean")) == 12
    assert batch["value_targets"][2] == pytest.approx(1 / np.std([4, 9, 5.5]), rel=1e-4)


class Reuser(Counter):
    """Hands out the same array every time, and scribbles on the action."""

    def __init__(self):
        super().__init__(action_space=box(1))
        self.buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[:] = self.steps
        return self.buffer

    def step(self, action):
        result = super().step(action)
        action[:] = 99
        return result


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_an_environment_may_reuse_its_arrays(mode):
    env = Reuser() if mode is None else SyncVectorEnv([Reuser], copy=False, autoreset_mode=mode)
    batch = tfrl.PPO(env, **QUICK).env_runner_group.sample(num_steps=6)
    assert (batch["obs"][:, 0].tolist(), batch["new_obs"][:, 0].tolist()) == ([0, 1, 2] * 2, [1, 2, 3] * 2)
    assert abs(batch["actions"]).max() <= 1


def test_box_actions_are_recorded_before_and_after_clipping():
    env = Counter(action_space=box(2, low=10, high=20))
    ppo = tfrl.PPO(env, **QUICK | {"model": TINY | {"log_std_init": 0.0}})
    batch = ppo.env_runner_group.sample(num_steps=30)
    draws = batch["sampled_actions"]
    assert draws.min() < 10 < 20 < draws.max()
    assert_identical([batch["actions"], np.array(env.actions)], [draws.clip(10, 20)] * 2)
    logp = ppo.policy.compute_log_likelihoods(draws, batch["obs"])
    np.testing.assert_allclose(batch["action_logp"], logp, atol=1e-4)


@pytest.mark.medium
def test_subprocesses_give_the_same_rows():
    batches = []
    for mode in ("sync", "async"):
        with tfrl.PPO("CartPole-v1", num_envs=2, gym_env_vectorize_mode=mode, **QUICK) as ppo:
            batches.append(dict(ppo.env_runner_group.sample(num_steps=100)))
    assert batches[0]["terminateds"].any()
    assert_identical(*batches)


def test_environments_start_differently():
    batch = tfrl.PPO("CartPole-v1", num_envs=4, **QUICK).env_runner_group.sample(num_steps=4)
    assert len(np.unique(batch["obs"], axis=0)) == 4


class Faulty(Counter):
    def __init__(self, fault):
        super().__init__([10])
        self.fault = fault

    def step(self, action):
        result = super().step(action)
        return self.fault(*result) if self.steps == 2 else result


@pytest.mark.parametrize("vectorised", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda obs, *rest: (obs * np.nan, *rest), "observation.*NaN"),
        (lambda obs, reward, *rest: (obs, np.nan, *rest), "reward.*NaN"),
        (lambda obs, reward, *rest: (obs, np.inf, *rest), "reward.*inf"),
    ],
)
def test_a_non_finite_value_from_the_environment_is_named_and_changes_nothing(vectorised, fault, message):
    env = SyncVectorEnv([lambda: Faulty(fault)]) if vectorised else Faulty(fault)
    ppo = tfrl.PPO(env, rollout_fragment_length=4, normalize_observations=True, normalize_rewards=True, **QUICK)
    before = ppo.policy.get_weights()
    with pytest.raises(tfrl.DataError, match=message):
        ppo.train()
    assert_identical(ppo.policy.get_weights(), before)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda obs, *rest: (np.zeros(2), *rest), "observation.*shape"),
        (lambda obs, reward, *rest: (obs, [1, 2], *rest), "reward"),
        (lambda obs, reward, *rest: (obs, None, *rest), "reward"),
        (lambda obs, reward, ended, cut, info: (obs, reward, ended, info), "terminated, truncated"),
    ],
)
def test_a_malformed_step_is_named(fault, message):
    with pytest.raises(tfrl.DataError, match=message):
        tfrl.PPO(Faulty(fault), **QUICK).train()


class Board(Counter):
    """Has no legal move from step `stuck_at` on."""

    def __init__(self, stuck_at):
        super().__init__([3])
        self.stuck_at = stuck_at
        self.observation_space = spaces.Dict(x=self.observation_space, action_mask=spaces.MultiBinary(2))

    def observe(self):
        return {"x": super().observe(), "action_mask": np.int8([0, self.steps < self.stuck_at])}


@pytest.mark.medium
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_only_a_final_observation_may_have_an_all_zero_mask(mode):
    ppo = tfrl.PPO(in_mode(mode, lambda: Board(3)), **QUICK)
    batch = ppo.env_runner_group.sample(num_steps=7)
    assert batch["actions"].tolist() == [1] * 7
    assert ppo.policy.learn_on_batch(batch)["learner_stats"]["entropy"] == 0
    with pytest.raises(tfrl.DataError, match="action_mask.*all zero"):
        tfrl.PPO(in_mode(mode, lambda: Board(2)), **QUICK).train()


@pytest.mark.parametrize(
    "space", [spaces.Text(4), spaces.Sequence(box(1)), spaces.Dict(a=box(1), b=spaces.Text(4))], ids=str
)
def test_an_unsupported_space_is_refused_with_advice(space):
    for pair in ((space, spaces.Discrete(2)), (box(1), space)):
        with pytest.raises(tfrl.UnsupportedSpaceError, match="wrapper"):
            tfrl.PPO(AnySpaces(*pair))


def test_a_plain_dict_of_spaces_is_refused_with_the_class_to_use():
    env = AnySpaces(box(1), spaces.Discrete(2))
    env.observation_space = {"a": box(1)}
    with pytest.raises(tfrl.UnsupportedSpaceError, match=r"Make it a gymnasium\.spaces\.Dict"):
        tfrl.PPO(env)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (None, {}, "needs an environment"),
        ("CartPol-v1", {}, "CartPole"),
        (42, {}, "Gymnasium id"),
        (lambda: 42, {}, "must return"),
        (Counter(), {"num_envs": 4}, "num_envs"),
        (lambda one=Counter(): one, {"num_envs": 2}, "same object"),  # noqa: B008
        ("CartPole-v1", {"env_config": {"gravity": 1}}, "gravity"),
    ],
)
def test_a_bad_environment_argument_is_named(env, settings, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tfrl.PPO(env, **settings)


@pytest.mark.parametrize("amount", [{"num_steps": 0}, {"num_episodes": -1}, {"num_steps": 1, "num_episodes": 1}])
def test_a_bad_sample_size_is_named(amount):
    with pytest.raises(tfrl.ConfigError, match=next(iter(amount))):
        tfrl.PPO(Counter(), **QUICK).env_runner_group.sample(**amount)

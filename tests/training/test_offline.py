"""BC, IQL, TD3+BC and CQL as algorithms: known values, resuming, exports, and the features in combination."""

import copy
import functools
import pickle

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from logged import counting, random_data, random_rows
from probes import TINY, TINY_LSTM, AnySpaces, Counter, Cue, assert_identical, box, differ

import tfrl
from tfrl import BC, CQL, IQL, TD3BC, Dataset
from tfrl.callbacks import Callback, EarlyStopping, Evaluate

slow = pytest.mark.slow
CHOICES, FAR = spaces.Discrete(3), box(2, low=10, high=20)
GRAPH = {"model": TINY, "compile": "graph", "seed": 0, "train_batch_size": 16}
EAGER = GRAPH | {"compile": "eager"}
LEARNS = GRAPH | {"model": {"fcnet_hiddens": [32]}, "train_batch_size": 64, "lr": 5e-3}
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(3), x=box(2), pair=spaces.Tuple([CHOICES, box(1)]))


def learned(algorithm, steps, **options):
    return algorithm.learn(steps, progress=False, **options)


def greedy(algorithm, obs):
    return algorithm.policy.compute_actions(obs, explore=False)[0]


@slow
def test_a_long_run_of_cql_does_not_rank_actions_by_their_luck():
    """The second action earns 0.5 more everywhere, and each reward has a deviation of 1."""
    rng = np.random.default_rng(0)
    obs, actions, ends = rng.uniform(-1, 1, (600, 4)).astype(np.float32), rng.integers(2, size=600), np.ones(600, bool)
    rewards = 0.5 * actions + rng.normal(size=600)
    data = Dataset({"obs": obs, "actions": actions, "rewards": rewards, "terminateds": ends, "truncateds": ~ends})
    settings = LEARNS | {"model": {"fcnet_hiddens": [64, 64]}, "lr": 2e-3, "compile": "auto"}
    runs = [learned(CQL(data=data, **settings, **more), 4000) for more in ({}, {"critic_shrinkage": 0})]
    with_it, without = (greedy(each, rng.uniform(-1, 1, (1000, 4))).mean() for each in runs)
    assert with_it > 0.9 and without < 0.8


@slow
@pytest.mark.parametrize("kind", [IQL, TD3BC, CQL])
def test_values_go_on_beyond_a_time_limit(kind):
    """Reward 1 and gamma 0.9. Each episode's last row, which has no next observation, has a reward that would show."""
    rows = random_rows(box(1), spaces.Discrete(2) if kind is CQL else box(1), 400, 2)
    ends = rows["terminateds"] | rows["truncateds"]
    rows |= {"rewards": np.where(ends, 0.0, 1.0), "terminateds": np.zeros(400, bool), "truncateds": ends}
    algorithm = learned(kind(data=Dataset(rows), gamma=0.9, tau=0.3, **LEARNS | {"lr": [[0, 0.02], [900, 1e-3]]}), 900)
    assert learned(algorithm, 50).metrics.peek(("learners", "q_mean")) == pytest.approx(10, rel=0.04)
    if kind is CQL:
        assert algorithm.policy.scores(rows["obs"][::2]).mean() == pytest.approx(10, rel=0.04)


@slow
@pytest.mark.parametrize("kind", [IQL, TD3BC, CQL])
def test_it_improves_on_random_play_with_a_delayed_choice(kind):
    """The first action pays a step later, in thousands. Cloning would earn nothing by it."""
    rng, count = np.random.default_rng(0), 1000
    cues = rng.choice([-1.0, 1.0], count)
    actions = rng.integers(2, size=(count, 2)) if kind is CQL else rng.uniform(-1, 1, (count, 2))
    outcomes = cues * (2 * actions[:, 0] - 1 if kind is CQL else actions[:, 0])
    obs = np.stack([np.stack([cues, 0 * cues], 1), np.stack([0 * cues, outcomes], 1)], 1).reshape(-1, 2)
    rows = {"obs": 50 + obs, "actions": actions.ravel(), "rewards": 1000 * obs[:, 1]}
    data = Dataset(rows | {"terminateds": np.arange(2 * count) % 2 == 1, "truncateds": np.zeros(2 * count, bool)})
    left, right = greedy(learned(kind(data=data, n_step=1, **LEARNS), 600), [[49, 50], [51, 50]])
    assert (left, right) == (0, 1) if kind is CQL else left < -0.3 < 0.3 < right


@slow
@pytest.mark.parametrize("kind", [BC, IQL, TD3BC, CQL])
def test_it_resumes_exactly_and_exports(kind, tmp_path):
    """In runs of updates, on nested observations, with actions in [10, 20] of which some lie on the bounds."""
    observed, chosen = (MASKED, CHOICES) if kind is CQL else (spaces.Dict(x=box(2), room=CHOICES), FAR)
    rows = random_rows(observed, chosen)
    if chosen is FAR:
        rows["actions"][::3] = [10, 20]
    Dataset(rows, observed, chosen).save(tmp_path / "data")
    settings = GRAPH | {"lr": [[0, 0.01], [100, 0.001]], "min_sample_timesteps_per_reporting": 5}
    settings |= {"critic_layer_norm": True, "critic_bc_coeff": 0.1} if kind is TD3BC else {}
    live = learned(kind(data=tmp_path / "data", **settings), 15)
    live.save(tmp_path / "saved")
    resumed = tfrl.load(tmp_path / "saved")
    assert (type(resumed), resumed.config, resumed.env_steps) == (kind, live.config, 15)
    results = [learned(each, 10).train() for each in (live, resumed)]
    assert_identical(resumed.policy.get_state(), live.policy.get_state())
    assert_identical(*(each["held_out"] for each in results))
    assert np.isfinite([*results[0]["learners"].values(), *results[0]["held_out"].values()]).all()
    assert results[0]["learners"]["num_updates_lifetime"] == int(live.policy.timestep) == 30

    live.export(tmp_path / "served")
    obs = rows["obs"] | {"x": 100 * rows["obs"]["x"]}
    inputs = {f"obs_{key}": obs[key] for key in obs if key != "pair"}
    inputs |= {f"obs_pair_{index}": part for index, part in enumerate(obs.get("pair", ()))}
    served = tf.saved_model.load(tmp_path / "served").signatures
    for name in ("explore", "serving_default"):
        actions = served[name](**{key: tf.constant(part) for key, part in inputs.items()})["actions"].numpy()
        assert all(action in chosen for action in actions)
    np.testing.assert_allclose(actions, greedy(live, obs), rtol=1e-5)


@slow
def test_a_run_of_updates_is_those_updates_one_by_one_in_one_call(monkeypatch):
    data, settings = random_data(box(2), FAR), GRAPH | {"compile": "auto", "lr": [[0, 0.01], [50, 0.001]]}
    together, apart, calls = TD3BC(data=data, **settings), TD3BC(data=data, **settings), []
    learn = together.policy.learn_on_batch
    monkeypatch.setattr(together.policy, "learn_on_batch", lambda *a, **k: calls.append(1) or learn(*a, **k))
    learned(together, 50)
    for steps in (49, 1):
        learned(apart, steps)
    assert len(calls) == 1
    for mine, theirs in zip(together.policy.model.get_weights(), apart.policy.model.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-4)


def test_normalisers_come_from_the_data_and_stay():
    rows = random_rows(box(2, low=50, high=90), CHOICES)
    cql = learned(CQL(data=Dataset(rows), gamma=0.5, **EAGER), 2)
    np.testing.assert_allclose(cql.policy.get_state()["obs_moments/0/mean"], rows["obs"].mean(0), rtol=1e-5)
    sums = [sum(0.5**k * rows["rewards"][t - k] for k in range(t % 5 + 1)) for t in range(120)]
    assert float(tfrl.losses.reward_scale(cql.policy)) == pytest.approx(np.std(sums), rel=1e-4)


def test_iql_learns_the_same_in_any_units_of_reward():
    """Nothing terminates, so a constant may be added too."""
    rows = random_rows(box(2), FAR)
    rows |= {"truncateds": rows["terminateds"] | rows["truncateds"], "terminateds": np.zeros(120, bool)}
    plain, odd = (
        learned(IQL(data=Dataset(rows | {"rewards": rewards}), **EAGER), 3)
        for rewards in (rows["rewards"], 1e4 * (rows["rewards"] - 30))
    )
    for mine, theirs in zip(plain.policy.model.get_weights(), odd.policy.model.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-4)


def test_a_loss_with_no_mark_gets_rewards_that_are_scaled_but_not_centred():
    data = Dataset(counting([3, 3]))
    unmarked = tfrl.CQLPolicy.with_updates(loss_fn=lambda policy, model, _, batch: tf.reduce_sum(model(batch["obs"])))
    auto, scaled = (
        CQL(data=data, policy_class=unmarked, **EAGER | more).policy for more in ({}, {"normalize_rewards": True})
    )
    assert tfrl.losses.reward_offset(auto) == 0
    assert tfrl.losses.reward_scale(auto) == tfrl.losses.reward_scale(scaled) != 1


def test_a_rare_reward_is_not_clipped():
    rows = counting([500] * 4) | {"rewards": np.arange(2000) == 1999}
    cql = CQL(data=Dataset(rows), **EAGER)
    assert float(cql.policy.codec.reward_normalizer(tf.constant(1.0), {}) * tfrl.losses.reward_scale(cql.policy)) == (
        pytest.approx(1)
    )


def test_the_next_logged_action_stays_within_its_episode():
    rows = counting([3, 2], "CT", new_obs=True) | {"actions": [10.0, 12.5, 15.0, 17.5, 20.0]}
    drawn = TD3BC(data=Dataset(rows), n_step=2, **EAGER).trainer.source.next_run(0, 50)[0]
    known = drawn["has_new_action"]
    assert (set(drawn["obs"][known, 0]), set(drawn["new_actions"][known, 0])) == ({0}, {0})


def test_the_held_out_loss_is_that_of_episodes_that_are_never_drawn():
    rows = counting([3] * 40)
    bc = BC(data=Dataset(rows), held_out_fraction=0.2, **EAGER)
    drawn = np.concatenate([bc.trainer.source.next_run(done, 50)[0]["obs"] for done in range(0, 500, 50)])
    is_held = ~np.isin(rows["obs"][:, 0], drawn)
    assert (is_held.sum(), set(is_held.reshape(40, 3).sum(1))) == (18, {0, 3})  # A fifth, from the tenth on.
    found = learned(bc, 2).metrics.peek(("held_out", "total_loss"))
    held = {name: column[is_held] for name, column in rows.items()}
    assert found == pytest.approx(bc.policy.compute_gradients(held)[1]["learner_stats"]["total_loss"], rel=1e-5)


@slow
def test_bc_clones_nested_and_masked_actions():
    chosen = spaces.Dict(a=CHOICES, b=FAR, c=spaces.MultiBinary(2), d=spaces.MultiDiscrete([2, 3], start=[5, 5]))
    observed = spaces.Dict(x=box(1), action_mask=spaces.Dict(a=spaces.MultiBinary(3)))
    rows = random_rows(box(1), CHOICES, 400)
    x = rows["obs"] = np.sign(rows["obs"])
    sign = (x > 0).astype(int)
    obs = {"x": x, "action_mask": {"a": np.ones((400, 3), np.int8)}}
    actions = {"a": 2 * sign[:, 0], "b": 15 + x * [5, -2], "c": sign ^ [0, 1], "d": 5 + sign * [1, 2]}
    bc = learned(BC(data=Dataset(rows | {"obs": obs, "actions": actions}, observed, chosen), **LEARNS), 400)
    for name, found in greedy(bc, obs).items():
        np.testing.assert_allclose(found, actions[name], atol=0.3)
    obs["action_mask"]["a"][:] = [0, 1, 0]
    assert set(greedy(bc, obs)["a"]) == {1}


@slow
def test_bc_with_an_lstm_remembers_and_resumes_exactly(tmp_path):
    cues, step = np.repeat(np.random.default_rng(0).choice([-1, 1], 60), 4), np.arange(240) % 4
    rows = {"obs": (cues * (step == 0))[:, None], "actions": (cues > 0) & (step == 3), "rewards": 0 * step}
    data = Dataset(rows | {"terminateds": step == 3, "truncateds": step < 0})
    env = functools.partial(Cue, delay=3)
    live = learned(BC(env, data=data, **LEARNS | {"model": TINY_LSTM | {"lstm_cell_size": 8}, "lr": 0.02}), 160)
    assert live.evaluate(20).mean_return == 1
    live.save(tmp_path)
    resumed = learned(tfrl.load(tmp_path, env, data=data), 50)
    assert_identical(resumed.policy.get_state(), learned(live, 50).policy.get_state())


def test_a_sequence_starts_from_the_state_that_acting_would_have():
    rows = counting([10, 3, 6])
    bc = BC(data=Dataset(rows), **GRAPH | {"model": TINY_LSTM})
    drawn = bc.trainer.source.next_run(0, 50)[0]
    begins, obs = drawn["sequence_starts"], drawn["obs"][:, 0]
    assert set(obs[begins]) == {0, 4, 8, 100, 200, 204}
    assert (np.diff(obs)[~begins[1:]] == 1).all()
    state = [part[None] for part in bc.policy.get_initial_state()]
    for step in range(8):
        state = bc.policy.compute_actions([[step]], state, explore=False)[1]
    for found, expected in zip(drawn["state_in"], state, strict=True):
        np.testing.assert_allclose(found[obs == 8][:1], expected, atol=1e-6)


@slow
def test_images_ids_and_lists():
    observed = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 1), np.uint8), user=spaces.Discrete(50), items=spaces.Sequence(box(2))
    )
    env = functools.partial(AnySpaces, observed, CHOICES)
    model = TINY | {"conv_filters": [[2, 3, 2]], "embeddings": {"user": 2}, "max_lengths": {"items": 64}}
    policy = tfrl.PPOPolicy(observed, CHOICES, {"model": model, "compile": "graph"})
    data = Dataset.record(policy, env, 40, seed=0)
    cql = CQL(env, data=data, **GRAPH | {"model": model})
    before = cql.policy.model.get_weights()
    assert differ(before, learned(cql, 2).policy.model.get_weights())
    assert np.isfinite([cql.evaluate(1).mean_return, tfrl.ope.fitted_q(cql.policy, data, steps=1).value]).all()


def test_an_action_that_never_varies():
    rows = random_rows(box(2), FAR)
    rows["actions"][:, 1] = 12
    iql = learned(IQL(data=Dataset(rows), **EAGER), 2)
    assert np.isfinite(list(iql.metrics.peek("learners").values())).all()
    assert set(greedy(iql, rows["obs"])[:, 1]) == {12}


def test_hooks_and_a_keras_model_of_the_users():
    seen = []

    def loss_fn(policy, model, dist_class, batch):
        seen.append((batch["obs"].numpy(), batch["returns"].numpy()))
        return -tf.reduce_mean(dist_class.from_logits(model(batch["obs"])).logp(batch["actions"]) * batch["returns"])

    policy_class = tfrl.BCPolicy.with_updates(
        make_model=lambda *_: keras.Sequential([keras.layers.Dense(2)]),
        postprocess_fn=lambda policy, fragment: {"returns": tfrl.returns_to_go(fragment, 1.0)},
        loss_fn=loss_fn,
    )
    settings = {"compile": "eager", "normalize_observations": False, "policy_class": policy_class}
    learned(BC(data=Dataset(counting([2, 3], "C-")), **settings), 1)
    assert dict(zip(seen[0][0][:, 0], seen[0][1], strict=True)) == {0: 3, 1: 2, 100: 6, 101: 5, 102: 3}


def test_callbacks_and_logs(tmp_path):
    class Listener(Callback):
        def on_episode_end(self, algorithm, episode): ...

    class Shaper(Callback):
        def on_sample(self, algorithm, fragment): ...

    data, settings = Dataset(counting([3] * 20)), EAGER | {"min_sample_timesteps_per_reporting": 2}
    bc = BC(Counter, data=data, log_dir=tmp_path, checkpoint_every=2, **settings)
    learned(bc, 99, callbacks=[Evaluate(4, 1), EarlyStopping(3)])
    assert bc.env_steps == tfrl.load(tmp_path / "checkpoint", Counter, data=data).env_steps == 4
    alone = BC(data=data, **settings | {"lr": 0.0})
    learned(alone, 99, callbacks=EarlyStopping(patience=4, key=("held_out", "total_loss"), minimize=True))
    assert alone.env_steps == 6
    with pytest.raises(tfrl.ConfigError, match="on_episode_end would never be called"):
        learned(alone, 0, callbacks=Listener())
    with pytest.raises(tfrl.ConfigError, match="Shaper.on_sample would never be called"):
        learned(alone, 0, callbacks=Shaper())
    for callback in (Evaluate(1), EarlyStopping(3)):
        with pytest.raises(tfrl.ConfigError, match="Evaluate"):
            learned(alone, 1, callbacks=callback)


def test_the_environment_gives_the_spaces_but_may_not_change_an_actions_meaning():
    rows = random_rows(box(3), box(1))
    iql = IQL("Pendulum-v1", data=Dataset(rows), **EAGER)
    assert iql.policy.action_space == gymnasium.make("Pendulum-v1").action_space
    with pytest.raises(tfrl.DataError, match="action_space"):
        IQL("Pendulum-v1", data=Dataset(rows, box(3), box(1)))
    with pytest.raises(tfrl.DataError, match="does not fit the environment: obs has shape"):
        IQL("MountainCarContinuous-v0", data=Dataset(rows))


def test_a_doubtful_guess_at_a_space_warns_or_is_refused(recwarn):
    counts, whole = counting([3]) | {"obs": [0, 70, 3]}, counting([3]) | {"actions": [0.0, 2.0, 1.0]}
    many = counting([60]) | {"actions": np.arange(60.0)}
    for data in (Dataset(counts, spaces.Discrete(71)), Dataset(whole, action_space=CHOICES), Dataset(many)):
        BC(data=data, **EAGER)
    assert not [each for each in recwarn if each.category is UserWarning]
    with pytest.warns(UserWarning, match="obs holds integers.* 71 categories"):
        BC(data=Dataset(counts), **EAGER)
    with pytest.raises(tfrl.DataError, match="actions holds a few whole numbers as floats"):
        BC(data=Dataset(whole), **EAGER)


def test_data_in_memory_is_shared_and_asked_for_again(tmp_path):
    data = Dataset(counting([3, 3]))
    bc = BC(data=data, **EAGER)
    assert bc.config.data is bc.config.copy().data is bc.config.to_dict()["data"] is data
    assert len(pickle.loads(pickle.dumps(copy.deepcopy(bc.config))).data) == 6
    bc.save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="Pass data="):
        tfrl.load(tmp_path)
    with pytest.warns(UserWarning, match="other data"):
        resumed = tfrl.load(tmp_path, Counter, data=Dataset(counting([2, 2])))
    for policy in (resumed.policy, tfrl.load_policy(tmp_path)):
        assert_identical(policy.get_weights(), bc.policy.get_weights())
    assert resumed.evaluate(1).mean_return == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: BC(data), "needs data.*first argument"),
        (lambda data: BC(data=counting([3])), "Dataset or a path"),
        (lambda data: IQL(data=data), "use CQL or BC"),
        (lambda data: CQL(data=random_data(box(1), FAR)), "Use IQL or TD3BC"),
        (lambda data: CQL(data=data, model=TINY_LSTM), "BC takes an LSTM"),
        (lambda data: CQL(data=Dataset(counting([1, 1], "CC"))), "no transition"),
        (lambda data: BC(data=Dataset(counting([2]) | {"obs": [0, 10**6]})), "1,000,001 categories"),
        (lambda data: BC(data=data, gamma=0.9), "gamma"),
        (lambda data: BC(data=data, num_env_runners=2), "num_env_runners"),
        (lambda data: BC(data=data).evaluate(), "needs an environment"),
        (lambda data: TD3BC(data=data, alpha=2.5, reach=0.1), "Set one"),
        (lambda data: tfrl.PPO(Counter, data=data), "BC.into"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(tfrl.TfrlError, match=message):
        make(Dataset(counting([3])))

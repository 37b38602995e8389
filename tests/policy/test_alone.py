"""A policy in a loop of the user's: its clock, `observe`, and gradients that are applied apart."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW, TINY, TINY_LSTM, Counter, assert_identical, box, differ, transitions

import tfrl
from tfrl.algorithms.ddpg import critic_loss

OBS, ACTIONS = box(4), spaces.Discrete(2)
ROWS = transitions(OBS, ACTIONS, 8)


def dqn(**config):
    return tfrl.DQNPolicy(OBS, ACTIONS, {"seed": 0, "model": TINY, "compile": "graph"} | config)


@pytest.mark.medium
def test_a_bare_loop_learns_the_value_of_a_reward_for_ever():
    policy = dqn(gamma=0.9, lr=0.02, target_network_update_freq=10, compile="auto", train_batch_size=2)
    same = np.ones((2, 4))
    rows = {"obs": same, "new_obs": same, "actions": [0, 1], "rewards": [1, 1], "terminateds": [False, False]}
    for _ in range(1000):
        policy.learn_on_batch(rows)
    np.testing.assert_allclose(policy.scores(same), 10, atol=0.1)


@pytest.mark.medium
@pytest.mark.parametrize("compile", ["eager", "auto"])
def test_each_minibatch_is_a_step_whether_or_not_they_share_a_call(compile):
    config = RAW | {"lr": [[0, 0.1], [8, 0.02]], "target_network_update_freq": 3, "compile": compile}
    together, apart = (dqn(exploration_config={"epsilon": [[0, 1], [8, 0]]}, **config) for _ in range(2))
    stats = together.learn_on_batch(ROWS, minibatch_size=2, shuffle=False)["learner_stats"]
    for start in range(0, 8, 2):
        apart.learn_on_batch(tfrl.SampleBatch(ROWS).rows(slice(start, start + 2)))
    assert (int(together.timestep), stats["num_target_updates"]) == (4, 1)
    assert stats["lr"] == pytest.approx(np.mean([0.1, 0.09, 0.08, 0.07]))
    assert float(together.exploration.epsilon) == 0.5
    for name, value in apart.get_state().items():
        np.testing.assert_allclose(together.get_state()[name], value, atol=1e-5, err_msg=name)


def test_once_it_has_observed_only_experience_counts_until_it_is_loaded(tmp_path):
    policy = dqn()
    policy.learn_on_batch(ROWS)
    policy.observe(ROWS)
    policy.learn_on_batch(ROWS)
    assert int(policy.timestep) == 1 + 8
    policy.save(tmp_path)
    loaded = tfrl.load_policy(tmp_path)
    loaded.learn_on_batch(ROWS)
    assert int(loaded.timestep) == 10


def test_an_algorithms_policy_counts_no_updates_until_that_is_closed():
    with tfrl.DQN(Counter, model=TINY, compile="graph", rollout_fragment_length=4) as algorithm:
        policy, rows = algorithm.policy, algorithm.env_runner_group.sample()
        policy.learn_on_batch(rows)
        assert int(policy.timestep) == algorithm.env_steps == 4
    policy.learn_on_batch(rows)
    assert int(policy.timestep) == 5


def test_observe_counts_real_rows_and_a_draw_does_not_count_them_again():
    policy = dqn(lr=0)
    fragment = {name: column.reshape(4, 2, *column.shape[1:]) for name, column in ROWS.items()}
    fragment["loss_mask"] = np.arange(8).reshape(4, 2) != 7
    before, replay = policy.scores(ROWS["obs"]), tfrl.ReplayBuffer(100)
    replay.add(policy.observe(fragment))
    assert (int(policy.timestep), len(replay)) == (7, 7)
    policy.learn_on_batch(replay.sample(4))
    state = policy.get_state()
    np.testing.assert_allclose(state["obs_moments/0/mean"], ROWS["obs"][:7].mean(0), atol=1e-6)
    np.testing.assert_allclose(state["obs_moments/0/variance"], ROWS["obs"][:7].var(0), atol=1e-6)
    assert differ(policy.scores(ROWS["obs"]), before)


def test_a_return_runs_on_from_one_observed_piece_to_the_next():
    policy, returns, running = dqn(normalize_rewards=True, gamma=0.5), [], 0.0
    for reward, ended in zip(ROWS["rewards"], ROWS["terminateds"] | ROWS["truncateds"], strict=True):
        returns.append(0.5 * running + reward)
        running = 0.0 if ended else returns[-1]
    for piece in (slice(0, 1), slice(1, 4), slice(4, 8)):
        policy.observe(tfrl.SampleBatch(ROWS).rows(piece))
    np.testing.assert_allclose(policy.get_state()["return_moments/variance"], np.var(returns), rtol=1e-5)


@pytest.mark.medium
def test_a_loop_of_observe_and_learn_is_the_algorithms_own():
    settings = {"seed": 0, "model": TINY, "compile": "graph", "num_envs": 2, "rollout_fragment_length": 4}
    settings |= {"normalize_observations": True, "normalize_rewards": True, "lr": [[0, 0.1], [30, 0]]}
    ppo = tfrl.PPO(Counter, **settings)
    alone = tfrl.PPOPolicy(ppo.policy.observation_space, ppo.policy.action_space, settings)
    for _ in range(3):
        fragment = ppo.env_runner_group.sample_fragment()
        raw = {name: each for name, each in fragment.items() if name not in ("vf_preds", "advantages", "value_targets")}
        observed = alone.observe(raw)
        np.testing.assert_allclose(observed["advantages"], fragment["advantages"], atol=1e-5)
        alone.learn_on_batch(observed), ppo.policy.learn_on_batch(fragment), ppo.env_runner_group.sync_weights()
    for name, value in ppo.policy.get_weights().items():
        np.testing.assert_allclose(alone.get_weights()[name], value, atol=1e-4, err_msg=name)


def test_a_refused_trajectory_counts_for_nothing():
    policy = dqn(normalize_observations=True)
    before = policy.get_state()
    for bad in (ROWS | {"rewards": np.full(8, np.nan)}, {"rewards": ROWS["rewards"]}):
        with pytest.raises(tfrl.DataError):
            policy.observe(bad)
    assert_identical(policy.get_state(), before)


@pytest.mark.medium
@pytest.mark.parametrize("observes", [False, True])
@pytest.mark.parametrize("target", [{"target_network_update_freq": 2}, {"target_network_update_freq": 0, "tau": 0.5}])
def test_applied_gradients_are_an_update_like_any_other(target, observes):
    whole, halves = (dqn(lr=[[0, 0.1], [40, 0]], normalize_observations=observes, **target) for _ in range(2))
    first = halves.target_model.get_weights()
    for _ in range(3):
        if observes:
            whole.observe(ROWS), halves.observe(ROWS)
        whole.learn_on_batch(ROWS)
        halves.apply_gradients(halves.compute_gradients(ROWS)[0])
    assert differ(halves.target_model.get_weights(), first)
    for name, value in whole.get_state().items():
        np.testing.assert_allclose(halves.get_state()[name], value, atol=1e-6, err_msg=name)


def test_applied_gradients_keep_the_delay_of_an_objective():
    policy = tfrl.TD3Policy(OBS, box(1), {"seed": 0, "model": TINY, "compile": "graph"})
    rows, targets = transitions(OBS, box(1)), [policy.target_model.get_weights()]
    for _ in range(2):
        policy.apply_gradients(policy.compute_gradients(rows)[0])
        targets.append(policy.target_model.get_weights())
    assert [int(each.iterations) for each in policy.optimizers.values()] == [2, 1]
    assert (differ(*targets[:2]), differ(*targets[1:])) == (False, True)


def test_the_error_of_a_failed_objective_says_which_others_have_moved():
    losses = {
        "critic": critic_loss,
        "actor": lambda policy, model, dist_class, batch: tf.reduce_mean(model(batch["obs"])) * np.nan,
    }
    policy = tfrl.DDPGPolicy.with_updates(loss_fn=losses)(OBS, box(1), {"model": TINY, "compile": "graph"})
    actor, critic = policy.model.actor.get_weights(), policy.model.critics[0].get_weights()
    with pytest.raises(tfrl.NonFiniteError, match=r"of the actor loss was not finite.* critic loss did take a step"):
        policy.learn_on_batch(transitions(OBS, box(1)))
    assert_identical(policy.model.actor.get_weights(), actor)
    assert differ(policy.model.critics[0].get_weights(), critic)


def test_the_one_reserved_name_is_refused_as_an_attribute_or_a_member():
    with pytest.raises(tfrl.ConfigError, match="name `parts`"):
        tfrl.DQNPolicy.with_updates(before_init=lambda policy, *_: setattr(policy, "parts", 3))(OBS, ACTIONS)
    with pytest.raises(tfrl.ConfigError, match="name `parts`"):
        tfrl.DQNPolicy.with_updates(mixins=[type("Mine", (), {"parts": 3})])


def test_hooks_may_set_attributes_of_any_other_name():
    names = ["actor", "learner", "clock", "ingestor", "network", "_parts", "_clock", "_variables"]

    class Mine:
        def setup(self):
            for name in names:
                setattr(self, name, keras.Variable(1.0))

        def observe(self):
            return "mine"

    policy_class = tfrl.DQNPolicy.with_updates(mixins=[Mine, tfrl.TargetNetwork])
    settings = {
        "learning_starts": 0,
        "min_sample_timesteps_per_reporting": 8,
        "compile": "graph",
        "rollout_fragment_length": 8,
    }
    algorithm = tfrl.DQN(Counter, policy_class=policy_class, model=TINY, **settings)
    assert algorithm.train()["learners"]["num_updates"] == 2
    assert algorithm.policy.observe() == "mine"
    assert {f"attribute/{name}/0/0" for name in names} <= algorithm.policy.get_state().keys()


def test_observe_goes_through_an_overridden_postprocess_trajectory():
    class Marking:
        def postprocess_trajectory(self, batch):
            return tfrl.SampleBatch(super().postprocess_trajectory(batch), mark=np.ones(8))

    policy = tfrl.VPGPolicy.with_updates(mixins=[Marking])(OBS, ACTIONS, {"compile": "graph"})
    assert {"mark", "returns"} <= policy.observe(ROWS).keys()
    assert int(policy.timestep) == 8


def test_a_loop_that_moves_the_clock_itself_is_not_counted_twice():
    policy = dqn()
    for _ in range(3):
        policy.timestep.assign_add(5)
        policy.learn_on_batch(ROWS)
    assert int(policy.timestep) == 15


def test_a_mixin_may_declare_the_policys_attributes_and_have_helpers_of_any_name():
    class Declaring:
        model = exploration = dist_class = None

        def _make_model(self):
            return keras.layers.Dense(9)

    policy = tfrl.DQNPolicy.with_updates(mixins=[Declaring, tfrl.TargetNetwork])(OBS, ACTIONS, {"compile": "eager"})
    policy.learn_on_batch(ROWS)
    assert isinstance(policy.model, tfrl.models.QNetwork) and policy.exploration.epsilon.numpy() < 1


@pytest.mark.parametrize("method", ["observe", "postprocess_trajectory"])
def test_interleaved_episodes_are_told_apart_by_their_ids(method):
    policy = tfrl.PPOPolicy(box(2), spaces.Discrete(2), {"model": TINY, "seed": 0, "compile": "eager"} | RAW)
    rows = tfrl.SampleBatch(transitions(box(2), spaces.Discrete(2), 24))
    rows["episode_id"] = ids = np.random.default_rng(0).choice(["north", "south", "west"], 24)
    found = getattr(policy, method)(rows)
    assert_identical(found["truncateds"], rows["truncateds"])
    for name in set(ids):
        alone = policy.postprocess_trajectory({key: rows[key][ids == name] for key in rows if key != "episode_id"})
        np.testing.assert_allclose(found["advantages"][ids == name], alone["advantages"], rtol=1e-5, atol=1e-6)
    fragment = {name: column.reshape(12, 2, *column.shape[1:]) for name, column in rows.items()}
    with pytest.raises(tfrl.DataError, match="episode_id changes"):
        getattr(policy, method)(fragment)


def test_a_recurrent_policy_refuses_interleaved_episodes():
    policy = tfrl.DQNPolicy(box(2), spaces.Discrete(2), {"model": TINY_LSTM, "compile": "eager"})
    rows = transitions(box(2), spaces.Discrete(2), 4) | {
        "state_in": [np.tile(s, (4, 1)) for s in policy.get_initial_state()]
    }
    assert policy.learn_on_batch(rows | {"episode_id": [0, 0, 1, 2]})["learner_stats"]["num_updates"] == 1
    with pytest.raises(tfrl.DataError, match="episode_id changes"):
        policy.learn_on_batch(rows | {"episode_id": [0, 1, 0, 1]})


def test_a_policy_whose_clock_is_the_users_still_measures_its_batches():
    policy = dqn()
    policy.timestep.assign(7)
    policy.learn_on_batch(ROWS)
    np.testing.assert_allclose(policy.codec.obs_normalizer.moments[()].mean, ROWS["obs"].mean(0), atol=1e-6)


def test_gradients_from_elsewhere_need_the_statistics_that_they_were_taken_under():
    gradients, server = dqn().compute_gradients(ROWS)[0], dqn()
    before = server.get_state()
    with pytest.raises(tfrl.ConfigError, match="observe"):
        server.apply_gradients(gradients)
    assert_identical(server.get_state(), before)
    server.observe(ROWS)
    server.apply_gradients(gradients)
    assert differ(server.model.get_weights(), dqn().model.get_weights())


def test_burn_in_is_refused_where_it_could_not_apply():
    with pytest.raises(tfrl.DataError, match="burn_in needs sequences"):
        dqn(model=TINY_LSTM, burn_in=2).learn_on_batch(ROWS)


def test_episodes_that_are_observed_in_turns_keep_their_own_running_returns():
    rows = tfrl.SampleBatch(ROWS | {"terminateds": np.zeros(8, bool), "truncateds": np.zeros(8, bool)})
    in_turns, side_by_side = (dqn(normalize_rewards=True) for _ in range(2))
    for start in range(0, 8, 2):
        in_turns.observe(rows.rows(slice(start, start + 2)) | {"episode_id": ["a", "b"]})
    side_by_side.observe({name: column.reshape(4, 2, *column.shape[1:]) for name, column in rows.items()})
    assert float(tfrl.losses.reward_scale(in_turns)) == pytest.approx(float(tfrl.losses.reward_scale(side_by_side)))

"""What reaches replay when episodes interleave, and rewards come late, twice or never."""

import collections
import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from live_support import (
    AMOUNT,
    CHOICE,
    OBS,
    SMALL,
    Clock,
    assert_same_rows,
    dqn,
    n_step_rows,
    play_out_of_order,
    stored_rows,
)

import tfrl
from tfrl import Live
from tfrl.callbacks import Callback

LSTM = {"model": {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}}


def finish(steps):
    return collections.deque(steps, maxlen=1)[0]


def walk(live, name, steps, rewarded=lambda step: True, first=0, number=0):
    ids = []
    for step in range(first, first + steps):
        ids.append(live.act([number, step], episode=name).id)
        if rewarded(step):
            live.reward(ids[-1], 1.0 + step)
    return ids


@pytest.mark.parametrize("n_step", [1, 3, 5])
def test_replay_gets_exactly_the_n_step_rows_whatever_the_order(tmp_path, n_step):
    rng = np.random.default_rng(n_step)
    lengths = [1, 2, *rng.integers(1, 20, 8).tolist()]
    with Live(learner := dqn(n_step=n_step, gamma=0.9), tmp_path) as live:
        played = finish(play_out_of_order(live, rng, lengths))
        result = live.learn()
    assert_same_rows(stored_rows(learner.replay), n_step_rows(played, n_step, 0.9))
    assert result["num_learned_lifetime"] == learner.env_steps == int(learner.policy.timestep) == sum(lengths)
    assert result["live"]["num_pending"] == result["live"]["num_late_rewards_lifetime"] == 0
    assert result["env_runners"]["num_episodes_lifetime"] == len(lengths)
    assert result["env_runners"]["episode_return_mean"] == pytest.approx(np.mean([sum(each[1]) for each in played]))
    assert not learner.replay.rows().keys() & {"due", "is_cut", "episode_serial"}


class Reopening:
    """A service that is started anew now and then."""

    def __init__(self, make, folder):
        self.make, self.folder, self.live = make, folder, None
        self.reopen()

    def reopen(self):
        if self.live:
            self.live.close()
        self.learner = self.make()
        self.live = Live(self.learner, self.folder)

    def __getattr__(self, name):
        return getattr(self.live, name)


def test_sums_go_on_across_restarts(tmp_path):
    service, rng = Reopening(lambda: dqn(n_step=3, gamma=0.9), tmp_path), np.random.default_rng(0)
    for count, played in enumerate(play_out_of_order(service, rng, [9, 12, 7], learn_share=0.5)):  # noqa: B007
        if count % 15 == 14:
            service.reopen()
    assert service.learn()["num_learned_lifetime"] == 28
    assert_same_rows(stored_rows(service.learner.replay), n_step_rows(played, 3, 0.9))


def test_a_missing_reward_holds_up_only_the_sums_that_need_it(tmp_path):
    with Live(learner := dqn(n_step=3, gamma=1.0), tmp_path, clock=(clock := Clock()), episode_timeout=50) as live:
        ids = walk(live, "a", 10, lambda step: step != 4)
        live.end("a", [0, 10])
        result = live.learn()
        assert (result["num_learned_lifetime"], result["live"]["num_pending"]) == (9, 1)
        assert sorted(step for _, step in stored_rows(learner.replay)) == [0, 1, 5, 6, 7, 8, 9]
        clock.now += 51
        walk(live, "b", 2, number=1)
        live.learn()
        rows = stored_rows(learner.replay)
        assert [rows[0, step][1:4] for step in (2, 3)] == [(3 + 4, 1, 4), (4, 1, 4)]  # They stop before the gap.
        live.reward(ids[4], 5.0)
        assert live.learn()["num_learned_lifetime"] == 11
        clock.now += 51
        walk(live, "c", 2, number=2)
        live.learn()
        assert stored_rows(learner.replay)[0, 4][1:4] == (5, 1, 5)


def test_an_episode_that_is_never_ended_is_cut_off(tmp_path):
    with Live(learner := dqn(n_step=3, gamma=1.0), tmp_path, clock=(clock := Clock())) as live:
        walk(live, "a", 4)
        clock.now += 34 * 86_400
        assert live.learn()["live"]["num_cut_off_lifetime"] == 0 and len(learner.replay) == 1
        clock.now += 2 * 86_400
        walk(live, "a", 2, number=1)  # A new episode, which the old one's last step must not lead into.
        result = live.learn()
        assert (result["num_learned_lifetime"], result["live"]["num_cut_off_lifetime"]) == (4, 1)
        assert (result["env_runners"]["episode_len_mean"], result["env_runners"]["episode_return_mean"]) == (4, 10)
        found = {key: row[1:5] for key, row in stored_rows(learner.replay).items()}
        assert found == {(0, 0): (6, 1, 3, False), (0, 1): (5, 1, 3, False), (0, 2): (3, 1, 3, False)}
        assert live.log()["episode"].tolist() == ["a"] * 4 + ["a #2"] * 2


def test_with_wait_all_are_due_only_after_it(tmp_path):
    with Live(learner := dqn(n_step=1), tmp_path, 10, -2.0, clock := Clock()) as live:
        ids = walk(live, "a", 3, lambda step: step == 0)
        live.end("a", terminated=True)
        clock.now += 9
        assert live.learn()["num_learned_lifetime"] == 0
        assert live.log()["reward_pending"].all()
        clock.now += 1
        assert live.log()["reward"].tolist() == [1, -2, -2]
        live.reward(ids[1], 7.0)
        assert live.learn()["num_learned_lifetime"] == 3
        live.reward(ids[2], 8.0)
        result = live.learn()
        assert (result["num_learned_lifetime"], result["live"]["num_late_rewards_lifetime"]) == (3, 1)
        assert learner.replay.rows()["rewards"].tolist() == live.log()["reward"].tolist() == [1, 7, -2]
        assert live.log()["late_reward"][2] == 8


def test_another_wait_applies_to_the_decisions_that_are_pending(tmp_path):
    with Live(dqn(), tmp_path, clock=(clock := Clock())) as live:
        walk(live, "a", 3, lambda step: False)
    clock.now += 5
    with Live(dqn(), tmp_path, wait=5, clock=clock) as live:
        assert live.learn()["num_learned_lifetime"] == 2


def test_a_folder_keeps_its_wait(tmp_path):
    with Live(dqn(), tmp_path, 5, -1.0, clock := Clock()) as live:
        walk(live, "a", 3, lambda step: step == 0)
    with Live(dqn(), tmp_path, clock=clock) as live:
        assert live.learn()["num_learned_lifetime"] == 0
        clock.now += 5
        assert live.learn()["live"]["reward_mean"] == 0 and live.log()["reward"].tolist() == [1, -1, -1]


def test_a_clock_that_jumps_once_keeps_no_episode_open(tmp_path):
    with Live(dqn(), tmp_path, clock=(clock := Clock()), episode_timeout=10) as live:
        for name, clock.now in enumerate([1e12, 0, 1, 2]):
            live.act([0, 0], episode=name)
        clock.now = 100
        assert live.learn()["live"]["num_cut_off_lifetime"] == 3
        with pytest.raises(tfrl.DataError, match="has been cut off"):
            live.end(1, terminated=True)


@pytest.mark.medium
def test_a_recurrent_model_keeps_each_episodes_state_and_gets_whole_sequences(tmp_path):
    def make():
        return dqn(**LSTM, n_step=2, burn_in=4, gamma=1.0, normalize_observations=False)

    service, rng, lengths = Reopening(make, tmp_path), np.random.default_rng(0), [11, 14, 6]
    for count, played in enumerate(play_out_of_order(service, rng, lengths)):  # noqa: B007
        if count == 30:
            service.reopen()
    service.learn()
    policy, replay = service.policy, service.learner.replay
    drawn = replay.sample(4000)
    starts = {tuple(each) for each in drawn["obs"][:, 0].astype(int).tolist()}
    assert starts == {(episode, step) for episode, length in enumerate(lengths) for step in range(0, length, 4)}
    for index in range(40):
        episode, first = drawn["obs"][index, 0].astype(int)
        rewards, real = played[episode][1], int(drawn["loss_mask"][index].sum())
        assert drawn["obs"][index, :real, 1].tolist() == list(range(first, min(first + 4, lengths[episode])))
        assert drawn["rewards"][index, :real].tolist() == [sum(rewards[t : t + 2]) for t in range(first, first + real)]
        state = policy.get_initial_state()
        for step in range(first - 4):
            state = policy.compute_single_action([episode, step], state)[1]
        found = np.hstack([part[index] for part in drawn["state_in"]])
        np.testing.assert_allclose(found, np.hstack(state), atol=1e-5)


@pytest.mark.medium
def test_sequences_go_on_after_a_reward_that_never_comes(tmp_path):
    with Live(learner := dqn(**LSTM, burn_in=0), tmp_path, clock=(clock := Clock()), episode_timeout=50) as live:
        walk(live, "a", 20, lambda step: step != 6)
        live.end("a", [0, 20])
        live.learn()
        assert len(learner.replay) == 4
        clock.now += 51
        walk(live, "b", 2, number=1)
        live.learn()
        drawn = learner.replay.sample(2000)
    assert len(learner.replay) == 19
    assert set(drawn["obs"][:, 0, 1].tolist()) == {0, 4, 11, 15, 19}  # The steps from 7 only lead up to those.
    assert not (drawn["obs"][..., 1] < 6)[drawn["new_obs"][..., 1] > 6].any()


def test_masks_are_obeyed_and_kept(tmp_path):
    space = spaces.Dict({"x": OBS, "action_mask": spaces.MultiBinary(3)})
    with Live(learner := dqn(observation_space=space, n_step=1, learning_starts=0), tmp_path) as live:
        for step in range(30):
            decision = live.act({"x": [0, step], "action_mask": np.arange(3) != step % 3}, episode=1)
            assert decision.action != step % 3 and decision.action_prob == pytest.approx(0.5)
            live.reward(decision.id, 1)
        with pytest.raises(tfrl.DataError, match="forbids"):
            live.record({"x": [0, 0], "action_mask": [1, 0, 1]}, 1, episode=2)
        with pytest.raises(tfrl.DataError, match="all zero"):
            live.end(1, {"x": [0, 30], "action_mask": [0, 0, 0]})
        live.end(1, {"x": [0, 30], "action_mask": [0, 0, 0]}, terminated=True)
        assert live.learn()["learners"]["num_updates_lifetime"] > 0
    assert learner.replay.rows()["new_obs"]["action_mask"][:2].tolist() == [[1, 0, 1], [1, 1, 0]]


def test_the_running_return_is_each_episodes_own(tmp_path):
    with Live(learner := dqn(normalize_rewards=True, gamma=0.5), tmp_path) as live:
        played = finish(play_out_of_order(live, np.random.default_rng(0), [6, 6, 6], learn_share=0))
    with Live(learner := dqn(normalize_rewards=True, gamma=0.5), tmp_path / "in order") as live:
        for step in range(7):
            for episode, (_, rewards) in enumerate(played):
                live.reward(live.act([episode, step], episode=episode).id, [*rewards, 0][step])
            live.learn()
    returns = [sum(0.5**k * each[step - k] for k in range(step + 1)) for _, each in played for step in range(6)]
    assert float(learner.policy.codec.reward_normalizer.scale()) == pytest.approx(np.std(returns), rel=1e-3)


def logged(action_space, steps=60):
    rng, ends = np.random.default_rng(0), np.arange(steps) % 20 == 19
    action_space.seed(0)
    rows = {"obs": rng.normal(size=(steps, 2)), "actions": [action_space.sample() for _ in range(steps)]}
    rows |= {"rewards": rng.normal(size=steps), "terminateds": ends, "truncateds": np.zeros(steps, bool)}
    return tfrl.Dataset(rows, OBS, action_space)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "action_space", "fields"),
    [
        ("DQN", CHOICE, {"prioritized_replay": True, "exploration_config": {"type": "RE3"}}),
        ("SAC", CHOICE, {}),
        ("SAC", AMOUNT, LSTM),
        ("DDPG", AMOUNT, {"data": True, "n_step": 2}),
        ("TD3", AMOUNT, {"clip_rewards": True}),
        ("FlashSAC", AMOUNT, {"data": True}),
        ("IQL", AMOUNT, {"data": True}),
        ("IQL", AMOUNT, {}),
        ("TD3BC", AMOUNT, {"data": True, "critic_bc_coeff": 0.1}),
        ("CQL", CHOICE, {"data": True}),
        ("BC", CHOICE, {"data": True}),
        ("BC", CHOICE, {"data": True, **LSTM}),
    ],
)
def test_each_algorithm_learns_live_and_resumes_where_it_was(tmp_path, name, action_space, fields):
    def make():
        kind = getattr(tfrl, name)
        own = {"learning_starts": 4, "training_intensity": 8.0} if issubclass(kind, tfrl.OffPolicyAlgorithm) else {}
        own |= fields | {"data": logged(action_space) if fields.get("data") else None}
        return kind(observation_space=OBS, action_space=action_space, **SMALL | own)

    with Live(learner := make(), tmp_path) as live:
        before = live.policy.get_weights()
        finish(play_out_of_order(live, np.random.default_rng(0), [9, 12, 8], learn_share=0.05))
        greedy = live.act([1.0, 2.0], episode="last", explore=False)
        live.record([1.0, 3.0], greedy.action, episode="last")
        live.reward(greedy.id, 1.0)
        result, state = live.learn(), live.policy.get_state()
        served = live.act([1.0, 2.0], episode="other", explore=False).action
    assert result["num_learned_lifetime"] == 30 and result["learners"]["num_updates_lifetime"] >= 15
    assert any(not np.array_equal(state[key], before[key]) for key in before if key.startswith("model/"))
    np.testing.assert_allclose(served, learner.policy.compute_single_action([1, 2], explore=False)[0], atol=1e-4)
    with Live(make(), tmp_path) as live:
        np.testing.assert_equal(live.policy.get_state(), state)
        assert live.learn()["num_learned_lifetime"] == 30


def test_offline_batches_mix_logged_rows_with_live_ones_that_name_the_next_action(tmp_path):
    seen = []

    class Spy(tfrl.TD3BCPolicy):
        def learn_on_batch(self, batch, **options):
            seen.append(batch)
            return {"learner_stats": {}}

    learner = tfrl.TD3BC(data=logged(AMOUNT), policy_class=Spy, **SMALL | {"n_step": 2, "train_batch_size": 64})
    with Live(learner, tmp_path) as live:
        for step in range(8):
            live.reward(live.record([500, step], step + 1.0, episode="a"), 1.0)
        live.end("a", [500, 8])
        live.learn()
    rows = tfrl.SampleBatch.concat(seen)
    own = rows.rows(rows["obs"][:, 0] == 500)
    assert 0 < own.count < rows.count and len(seen) == 8
    assert (own["has_new_action"] == (own["new_obs"][:, 1] < 8)).all()
    known = own.rows(own["has_new_action"])
    np.testing.assert_allclose(known["new_actions"][:, 0], (known["new_obs"][:, 1] + 1) / 5 - 1, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "action_space", "own"),
    [("TD3", AMOUNT, {}), ("TD3", AMOUNT, {"exploration_config": {"type": "RE3"}}), ("DQN", CHOICE, {})],
)
def test_after_data_there_is_no_stretch_of_random_actions(tmp_path, name, action_space, own):
    def distance(folder, **fields):
        fields |= own
        learner = getattr(tfrl, name)(observation_space=OBS, action_space=action_space, **SMALL | fields)
        with Live(learner, tmp_path / folder) as live:
            best = live.act([0, 0], episode="greedy", explore=False).action
            return np.mean([abs(live.act([0, 0], episode=each).action - best) for each in range(300)])

    assert distance("with", data=logged(action_space)) < 0.6 * distance("without")


@pytest.mark.parametrize(("own", "steps"), [({}, 0), ({"random_timesteps": 7}, 7)])
def test_after_data_an_automatic_random_start_goes_and_a_chosen_one_stays(tmp_path, own, steps):
    with Live(tfrl.FlashSAC(data=logged(AMOUNT), exploration_config=own, **SMALL), tmp_path) as live:
        assert live.policy.exploration.random_timesteps == steps


def test_noise_that_is_correlated_in_time_follows_each_episode(tmp_path):
    exploration = {"random_timesteps": 0, "ou_theta": 0.01, "ou_sigma": 0.02}
    learner = tfrl.DDPG(observation_space=OBS, action_space=AMOUNT, exploration_config=exploration, **SMALL)
    with Live(learner, tmp_path) as live:
        actions = np.array([[live.act([0, 0], episode=each).action[0] for each in range(8)] for _ in range(60)])
    assert np.diff(actions, axis=0).std() == pytest.approx(0.02 * 5, rel=0.15)
    assert actions[-1].std() > 3 * actions[0].std()


def test_two_openings_do_not_explore_alike(tmp_path):
    def day():
        with Live(dqn(), tmp_path) as live:
            return [live.act([0, 0], episode=each).action for each in range(20)]

    assert day() != day()


@pytest.mark.medium
def test_hindsight_gets_whole_episodes(tmp_path):
    env = gymnasium.make("tfrl/BitFlipping-v0", bits=4)
    learner = tfrl.DQN("tfrl/BitFlipping-v0", env_config={"bits": 4}, hindsight=True, learning_starts=0, **SMALL)
    with Live(learner, tmp_path) as live:
        owed = []
        for episode in range(6):
            obs, done = env.reset(seed=episode)[0], False
            while not done:
                decision = live.act(obs, episode=episode)
                obs, reward, terminated, truncated, _ = env.step(decision.action)
                owed.append((decision.id, reward))
                done = terminated or truncated
            live.end(episode, obs, terminated=terminated)
        for id, reward in owed[::-1]:
            live.reward(id, reward)
        live.learn()
    rows = learner.replay.rows()
    assert rows.count == len(owed) and ((rows["steps_left"] == 0) == (rows["terminateds"] | rows["truncateds"])).all()


def test_callbacks_and_logs(tmp_path):
    heard = collections.Counter()

    class Listener(Callback):
        def on_sample(self, algorithm, fragment):
            heard["steps"] += int(fragment["loss_mask"].sum())

        def on_episode_end(self, algorithm, episode):
            heard["return"] += episode.total_reward

        def on_train_result(self, algorithm, result):
            heard["learned"] = result["num_learned_lifetime"]

    for first in (0, 4):
        with Live(dqn(log_dir=str(tmp_path / "logs")), tmp_path / "live", callbacks=Listener()) as live:
            walk(live, "a", 4, first=first)
            if first:
                live.end("a", terminated=True)
            live.learn(), live.learn()
    assert heard == {"steps": 8, "return": 36, "learned": 8}
    lines = (tmp_path / "logs" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["num_learned_lifetime"] for line in lines] == [3, 8]


def test_an_algorithm_goes_from_its_simulator_to_live_and_back(tmp_path):
    learner = tfrl.DQN("CartPole-v1", learning_starts=0, **SMALL).learn(64, progress=False)
    with Live(learner, tmp_path) as live:
        live.reward(live.act(np.zeros(4), episode=1).id, 1.0)
        live.end(1, np.zeros(4))
        assert live.learn()["num_learned_lifetime"] == 1
        with pytest.raises(tfrl.ConfigError, match="live.learn"):
            learner.learn(10, progress=False)
    assert learner.learn(32, progress=False).env_steps == 97
    assert tfrl.load(tmp_path / "checkpoint").env_steps == 65


def test_lists_of_any_length_in_an_observation(tmp_path):
    space = spaces.Dict({"items": spaces.Sequence(OBS)})
    learner = dqn(observation_space=space, n_step=1, model={"fcnet_hiddens": [8], "max_lengths": {"items": 3}})
    with Live(learner, tmp_path) as live:
        for count in (1, 3, 0):
            live.reward(live.act({"items": [[count, 1]] * count}, episode="a").id, 1)
        live.record({"items": [[2, 2]]}, 0, episode="a")
        assert live.learn()["num_learned_lifetime"] == len(live.log()) - 1 == 3
    assert sorted(leaf.sum() for leaf in learner.replay.rows()["obs"]["items"].values()) == [4, 14]


def test_spaces_alone_make_an_algorithm_that_saves_and_cannot_sample(tmp_path):
    (learner := tfrl.PPO(observation_space=OBS, action_space=CHOICE)).save(tmp_path)
    assert tfrl.load(tmp_path).policy.observation_space == OBS
    for call, message in [
        (lambda: learner.learn(1, progress=False), "given no environment"),
        (lambda: tfrl.IQL(observation_space=OBS, action_space=AMOUNT).train(), "has no data"),
        (lambda: tfrl.DQN(observation_space=OBS), "must both be"),
        (lambda: tfrl.DQN("CartPole-v1", observation_space=OBS, action_space=CHOICE), "but the environment's is"),
    ]:
        with pytest.raises(tfrl.ConfigError, match=message):
            call()

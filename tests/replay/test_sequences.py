"""Sequences from replay, against episodes that are known step by step."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from probes import assert_identical

import tfrl
from tfrl.replay.buffer import ReplayBuffer
from tfrl.replay.sequences import SequenceAdder, SequenceReplay, Sequencing
from tfrl.replay.table import SavedReplay

GAMMA, INITIAL = 0.5, [np.float32([-1, -1]), np.full((1, 3), -2, np.float32)]


def state_before(episode, step):
    return [np.float32([episode, step]), np.full((1, 3), step, np.float32)] if step else INITIAL


class Player:
    """Observes (episode, step) and earns step + 1. Even episodes terminate. Some steps are padding."""

    def __init__(self, num_envs, lengths, gaps=0.2):
        self.rng, self.lengths, self.gaps = np.random.default_rng(0), lengths, gaps
        self.now, self.num_episodes = [(index, 0) for index in range(num_envs)], num_envs

    def length(self, episode):
        return self.lengths[episode % len(self.lengths)]

    def step(self, env):
        (episode, step), is_real = self.now[env], self.rng.random() >= self.gaps
        is_last = step + 1 == self.length(episode)
        if is_real:
            self.now[env] = (self.num_episodes, 0) if is_last else (episode, step + 1)
            self.num_episodes += is_last
        flags = is_last and episode % 2 == 0, is_last and episode % 2 == 1, is_real
        return [episode, step], [episode, step + 1], step + 1.0, *flags, *state_before(episode, step + 1)

    def fragment(self, length):
        steps = [self.step(env) for _ in range(length) for env in range(len(self.now))]
        columns = [np.reshape(each, (length, len(self.now), *np.shape(each[0]))) for each in zip(*steps, strict=True)]
        names = ("obs", "new_obs", "rewards", "terminateds", "truncateds", "loss_mask")
        return dict(zip(names, columns, strict=False)) | {"state_out": columns[-2:]}


def filled(cut, player, fragments, capacity=1000, **settings):
    replay, blocks = SequenceReplay(cut, capacity, seed=0, **settings), SequenceAdder(cut)
    for length in fragments:
        if rows := blocks.push(player.fragment(length)):
            replay.add(rows)
    return replay, blocks


def drawable(replay, cut):
    """The (episode, step) at which a sequence starts whose earlier blocks are all stored."""
    stored = set(map(tuple, replay.rows()["obs"].tolist()))
    back = range(0, cut.length * cut.blocks_back + 1, cut.length)
    return {
        (episode, step)
        for episode, step in stored
        if step % cut.length == 0 and all((episode, step - each) in stored for each in back if each <= step)
    }


def assert_right(replay, cut, player, count=40):
    stored, batch = set(map(tuple, replay.rows()["obs"].tolist())), replay.sample(count * cut.length)
    starts = drawable(replay, cut)
    assert set(map(tuple, replay.rows()["obs"][replay.probabilities() > 0].tolist())) == starts
    for each in (batch.rows(index) for index in range(count)):
        episode, start = each["obs"][0].tolist()
        known = max(step for its, step in stored if its == episode) + 1
        steps = [min(step, known - 1) for step in range(start, start + cut.length)]
        ends = [min(step + cut.n_step, known) for step in steps]
        assert (episode, start) in starts and each["obs"].tolist() == [[episode, step] for step in steps]
        assert each["loss_mask"].tolist() == [start + ahead < known for ahead in range(cut.length)]
        assert each["new_obs"].tolist() == [[episode, end] for end in ends]
        spans = [range(step, end) for step, end in zip(steps, ends, strict=True)]
        assert each["rewards"].tolist() == [sum(GAMMA**k * (at + 1) for k, at in enumerate(span)) for span in spans]
        assert each["discounts"].tolist() == [GAMMA ** len(span) for span in spans]
        assert each["steps_summed"].tolist() == list(map(len, spans))
        for name, parity in (("terminateds", 0), ("truncateds", 1)):
            assert each[name].tolist() == [end == player.length(episode) and episode % 2 == parity for end in ends]
        if cut.n_step > 1:
            assert each["bridge_obs"].tolist() == [[episode, min(start + k, known)] for k in range(1, cut.n_step)]
        burnt = min(cut.burn_in, start)
        assert_identical(each["state_in"], state_before(episode, start - burnt))
        if cut.burn_in:
            real = each["burn_in_obs"][cut.burn_in - each["burn_in_steps"] :]
            assert real.tolist() == [[episode, step] for step in range(start - burnt, start)]


cuts = st.builds(Sequencing, st.integers(1, 5), st.integers(0, 7), st.integers(1, 7), st.just(GAMMA), st.just(INITIAL))


@settings(max_examples=60)
@given(
    cuts,
    st.integers(1, 3),
    st.lists(st.integers(1, 25), min_size=1, max_size=4),
    st.lists(st.integers(1, 40), min_size=1, max_size=6),
    st.sampled_from([90, 1000]),
    st.sampled_from([0.0, 0.7]),
)
def test_a_sequence_is_a_stretch_of_one_episode(cut, num_envs, lengths, fragments, capacity, alpha):
    player = Player(num_envs, lengths)
    replay, blocks = filled(cut, player, [*fragments, *[3] * 12], capacity, alpha=alpha)
    assert_right(replay, cut, player)
    resumed = SequenceReplay(cut, capacity, alpha=alpha)
    resumed.set_state(replay.get_state())
    if rows := blocks.flush():
        replay.add(rows)
        resumed.add(rows)
    assert_identical(dict(resumed.sample(50, 0.5)), dict(replay.sample(50, 0.5)))
    assert_right(resumed, cut, player)


CUT = Sequencing(4, 2, 2, GAMMA, INITIAL)


@pytest.mark.parametrize("capacity", [30, 50, 500])
@pytest.mark.parametrize("in_pieces", [False, True], ids=["whole", "as a shard"])
def test_saved_sequences_load_into_any_capacity(capacity, in_pieces):
    player = Player(2, [9, 30])
    state, resumed = filled(CUT, player, [5] * 15, 50, alpha=1.0)[0].get_state(), SequenceReplay(CUT, capacity, alpha=1)
    if in_pieces:
        for rows, priorities in SavedReplay(state).batches(capacity):
            resumed.add(rows, priorities)
        resumed.count_on_from(SavedReplay(state).header)
    else:
        resumed.set_state(state)
    assert_right(resumed, CUT, player)


def test_every_step_is_learned_from_equally_often():
    replay, _ = filled(CUT, Player(1, [9], gaps=0), [9])
    batch = replay.sample(4 * 6000)
    np.testing.assert_allclose(np.bincount(batch["obs"][batch["loss_mask"], 1]) / 6000, 1 / 3, atol=0.02)


def test_a_priority_belongs_to_a_sequence():
    replay, _ = filled(CUT, Player(1, [9], gaps=0), [9], alpha=1.0, epsilon=0.0)
    replay.update_priorities(np.array([[0, 1, 2, 3], [4, 5, 6, 7], [8, 8, 8, 8]]), np.array([1.0, 3.0, 4.0]))
    np.testing.assert_allclose(replay.probabilities(), np.array([1, 0, 0, 0, 3, 0, 0, 0, 4]) / 8)
    batch = replay.sample(200, 1.0)
    np.testing.assert_allclose(batch["weights"], np.array([1, 1 / 3, 1 / 4])[batch["obs"][..., 1] // 4], rtol=1e-6)


def test_blocks_whose_past_was_lost_only_serve_later_ones():
    player, blocks, replay = Player(1, [30], gaps=0), SequenceAdder(CUT), SequenceReplay(CUT, 99)
    blocks.push(player.fragment(4))
    replay.add(blocks.push(player.fragment(4)))
    assert not replay.can_sample
    with pytest.raises(tfrl.DataError, match="no whole sequence"):
        replay.sample(4)
    replay.add(blocks.push(player.fragment(4)))
    assert_right(replay, CUT, player)


def test_a_replay_too_small_for_a_sequence_says_so():
    with pytest.raises(tfrl.ConfigError, match="replay_capacity"):
        filled(CUT, Player(1, [99], gaps=0), [12], capacity=6)[0].sample(4)


@pytest.mark.parametrize("lengths", [[2], [200]])
def test_a_state_is_stored_once_for_each_sequence(lengths):
    cut, player = Sequencing(32, 8, 1, GAMMA, [np.zeros(64, np.float32)] * 2), Player(1, lengths, gaps=0)
    fragment = player.fragment(200) | {"state_out": [np.ones((200, 1, 64), np.float32)] * 2}
    replay, plain = SequenceReplay(cut, 1000), ReplayBuffer(1000)
    replay.add(SequenceAdder(cut).push(fragment))
    plain.add({name: fragment[name] for name in fragment if name != "state_out"})
    assert len(replay) == len(plain) and (replay.nbytes - plain.nbytes) / 1000 == 128 * 4 / 32 + 10

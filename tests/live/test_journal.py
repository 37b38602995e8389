"""No decision and no reward is lost, and each is learned once: through kills, full disks, threads and pruning."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
from live_support import AMOUNT, CHOICE, OBS, Clock, dqn, plain_bandit, stored_rows

import tfrl
from tfrl import Live
from tfrl.callbacks import Callback, Evaluate

SERVICE = """
import sys, threading
import numpy as np
import tfrl, tfrl.live.learning
from live_support import dqn, plain_bandit

tfrl.live.learning._LEAST_WORK_S, tfrl.live.learning._WORK_FOR_A_SAVE = 0.02, 0.1  # So that kills land in saves too.
kind, folder, life = sys.argv[1], sys.argv[2], int(sys.argv[3])
live = tfrl.Live(dqn(replay_capacity=10**6) if kind == "dqn" else plain_bandit(), folder)

def learn():
    while True:
        live.learn()
        print(file=sys.stderr, flush=True)

threading.Thread(target=learn, daemon=True).start()
rng, owed = np.random.default_rng(life), []
for count in range(9000):
    id = live.act([life, count], episode=int(rng.integers(4))).id
    print("act", id, count, flush=True)
    owed.append((id, count))
    while len(owed) > 5:
        id, reward = owed.pop(rng.integers(len(owed)))
        live.reward(id, reward)
        print("reward", id, reward, flush=True)
threading.Event().wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dqn", "bandit"])
def test_kills_at_random_moments_lose_nothing(tmp_path, kind):
    rng, said = np.random.default_rng(0), {"act": {}, "reward": {}}
    paths = os.pathsep.join([str(Path(tfrl.__file__).parents[1]), str(Path(__file__).parents[1] / "support")])
    for life in range(5):
        with (tmp_path / "said").open("w") as out:
            command = [sys.executable, "-c", SERVICE, kind, str(tmp_path / "live"), str(life)]
            service = subprocess.Popen(
                command, stdout=out, stderr=subprocess.PIPE, env=os.environ | {"PYTHONPATH": paths}
            )
        with service:
            calls = 0
            while calls < 3 or (tmp_path / "said").stat().st_size < 2000:
                assert (line := service.stderr.readline()) and b"Traceback" not in line, service.stderr.read(500)
                calls += line == b"\n"
            time.sleep(rng.uniform(0, 1.5))
            service.send_signal(signal.SIGKILL)
        for line in (tmp_path / "said").read_text().split("\n")[:-1]:
            what, id, number = line.split()
            said[what][id] = float(number)
    learner = dqn(replay_capacity=10**6) if kind == "dqn" else plain_bandit()
    with Live(learner, tmp_path / "live") as live:
        log = live.log().set_index("id")
        assert log["obs_1"][list(said["act"])].tolist() == list(said["act"].values())
        assert log["reward"][list(said["reward"])].tolist() == list(said["reward"].values())
        live.reward(log.index[log["reward"].isna()], log["obs_1"][log["reward"].isna()])
        for episode in range(4) if kind == "dqn" else ():
            live.end(episode, terminated=True)
        assert live.learn()["num_learned_lifetime"] == len(log)
    if kind == "dqn":
        assert sorted(learner.replay.rows()["obs"].tolist()) == sorted(log[["obs_0", "obs_1"]].to_numpy().tolist())
    else:
        batch = {"obs": log[["obs_0", "obs_1"]].to_numpy(), "actions": log["action"], "rewards": log["obs_1"]}
        (reference := plain_bandit()).learn_on_batch(batch | {"infos": {"regret": np.zeros(len(log))}})
        np.testing.assert_allclose(learner.model.ridge.tallies[:, 0], np.bincount(log["action"], minlength=3))
        np.testing.assert_allclose(learner.scores([[1, 2]]), reference.scores([[1, 2]]), atol=1e-5)


def test_a_step_that_fails_halfway_is_done_again_whole(tmp_path):
    class Failing(Callback):
        calls = 0

        def on_sample(self, algorithm, fragment):
            self.calls += 1
            if self.calls == 3:
                raise KeyboardInterrupt

    with Live(learner := dqn(n_step=1), tmp_path, callbacks=Failing()) as live:
        for step in range(100):
            live.reward(live.act([0, step], episode="a").id, step)
        with pytest.raises(KeyboardInterrupt):
            live.learn()
        assert live.learn()["num_learned_lifetime"] == learner.env_steps == 99
    assert sorted(stored_rows(learner.replay)) == [(0, step) for step in range(99)]


def test_a_callback_that_fails_after_an_iteration_undoes_nothing(tmp_path):
    class Nested(Callback):
        def on_train_result(self, algorithm, result):
            live.learn()

    with Live(learner := dqn(n_step=1), tmp_path) as live:
        live.reward(live.act([0, 0], episode="a").id, 1)
        live.end("a", [0, 1])
        with pytest.raises(tfrl.ConfigError, match="callback cannot call learn"):
            live.learn(callbacks=Nested())
        assert len(learner.replay) == 1


def test_a_full_disk_is_a_clear_error_that_loses_nothing(tmp_path):
    with Live(learner := dqn(n_step=1), tmp_path) as live:
        writer, ids = live._journal._writer, []
        writer.execute(f"PRAGMA max_page_count = {writer.execute('PRAGMA page_count').fetchone()[0] + 3}")
        with pytest.raises(tfrl.CheckpointError, match="disk may be full.*no effect") as caught:
            while True:
                ids.append(live.act([0, len(ids)], episode="a").id)
        assert isinstance(caught.value, OSError) and live.log()["id"].tolist() == ids
        writer.execute("PRAGMA max_page_count = 1000000")
        live.reward([*ids, live.act([0, len(ids)], episode="a").id], np.ones(len(ids) + 1))
        live.learn()
    assert [row[3] for row in stored_rows(learner.replay).values()] == list(range(1, len(ids) + 1))


def test_threads_share_one_while_it_learns(tmp_path):
    def serve(store):
        for step in range(80):
            live.reward(live.act([store, step], episode=store).id, step)
        live.end(store, [store, 80])

    with Live(learner := dqn(n_step=1, learning_starts=0), tmp_path) as live:
        threads = [threading.Thread(target=serve, args=[store]) for store in range(4)]
        threads += [threading.Thread(target=live.learn), threading.Thread(target=live.log)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            live.learn()
        assert live.learn()["num_learned_lifetime"] == 320
    assert {key: row[1] for key, row in stored_rows(learner.replay).items()} == {
        (store, step): step for store in range(4) for step in range(80)
    }


@pytest.mark.parametrize("make", [dqn, plain_bandit])
def test_decisions_go_on_while_learn_is_busy(tmp_path, make):
    class Slow(Callback):
        def on_sample(self, algorithm, fragment):
            (thread := threading.Thread(target=lambda: live.reward(live.act([0, 9], episode="b").id, 1))).start()
            thread.join(60)
            assert not thread.is_alive()

    with Live(make(), tmp_path) as live:
        for step in range(2):
            live.reward(live.act([0, step], episode="a").id, 1)
        assert live.learn(callbacks=Slow())["live"]["num_decisions_lifetime"] == 3


def test_pruning_keeps_what_has_yet_to_be_learned(tmp_path):
    with Live(learner := dqn(n_step=1), tmp_path, clock=(clock := Clock())) as live:
        ids = [live.act([0, step], episode="a").id for step in range(300)]
        live.reward(ids[:100] + ids[101:], np.ones(299))
        live.learn()
        assert live.prune(older_than=1) == 0
        clock.now += 2
        assert live.prune(older_than=1) == 297
        assert live.log()["step"].tolist() == [100, 101, 299]  # The second is the outcome of the first.
        assert live.log()["episode"].tolist() == ["a", "a", "a #2"]
        live.reward(ids[100], 5.0)
        live.end("a", [0, 300])
        result = live.learn()
        assert (result["env_runners"]["episode_return_mean"], result["live"]["num_pending"]) == (304, 0)
        assert stored_rows(learner.replay)[0, 100][3] == 101 and live.prune(0.5) == 3
        with pytest.raises(tfrl.DataError, match="may have been pruned"):
            live.reward(ids[0], 1.0)
        live.act([1, 0], episode="a"), live.end("a", terminated=True)
        clock.now += 1
        assert (live.prune(0), live.prune(0, unrewarded=True)) == (0, 1)
    with Live(dqn(n_step=1), tmp_path) as live:
        counts = live.learn()["live"]
    assert (counts["num_decisions_lifetime"], counts["num_pending"]) == (301, 0)


def test_pruning_unrewarded_decisions_leaves_none_without_its_outcome(tmp_path):
    with Live(learner := dqn(n_step=1), tmp_path, clock=(clock := Clock())) as live:
        ids = [live.act([0, step], episode="a").id for step in range(5)]
        live.reward(ids[1], 1.0)
        clock.now += 20
        assert live.prune(10, unrewarded=True) == 1
        live.reward(ids[2:4], [1.0, 1.0])
        live.learn()
    assert {step: row[3] for (_, step), row in stored_rows(learner.replay).items()} == {1: 2, 2: 3, 3: 4}


def test_pruning_after_a_kill_keeps_what_must_be_learned_again(tmp_path):
    live = Live(plain_bandit(), tmp_path, clock=(clock := Clock()))
    live.reward(live.act([0, 0]).id, 1.0)
    live._learning._queue.enqueue(1, clock.now)
    live._learning._resources.close()
    clock.now += 1
    with Live(plain_bandit(), tmp_path, clock=clock) as live:
        assert (live.prune(0), live.learn()["num_learned_lifetime"], live.prune(0)) == (0, 1, 1)


def test_ids_stay_data(tmp_path):
    names = ["'; DROP TABLE decisions; --", "../../x", "007", "7", 7, "a\0b", "\N{SNOWMAN}", ":name", 2**63 - 1]
    with Live(dqn(), tmp_path / "live") as live:
        for place, name in enumerate(names):
            assert live.record([place, 0], 1, episode=name, id=name) == name
            live.reward(name, place)
        log = live.log()
        assert log["id"].tolist() == names and log["reward"].tolist() == list(range(9)) and not log["step"].any()
        assert live.record([0, 0], 1, episode=np.int64(3), id=(given := uuid.uuid4())) == str(given)
        with pytest.raises(tfrl.DataError, match=f"One has the id {2**63 - 1}|No decision"):
            live.reward(str(2**63 - 1), 1)
    assert [each.name for each in tmp_path.iterdir()] == ["live"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda live, id: live.act([0, 0]), "Name this one"),
        (lambda live, id: live.act([0, np.nan], episode="a"), "finite"),
        (lambda live, id: live.act([0, 1e30], episode="a"), "too large"),
        (lambda live, id: live.act([0], episode="a"), "shape"),
        (lambda live, id: live.act([0, 0], episode=("a", 1)), "text or a whole number"),
        (lambda live, id: live.act([0, 0], episode="\ud800"), "text or a whole number"),
        (lambda live, id: live.act([0, 0], episode="a", slate_size=2), "for a bandit"),
        (lambda live, id: live.reward("unknown", 1), "No decision has the id 'unknown'"),
        (lambda live, id: live.reward([id, "unknown"], [1, 1]), "No decision"),
        (lambda live, id: live.reward([id, id], 1), "as many"),
        (lambda live, id: live.reward(id, np.inf), "finite"),
        (lambda live, id: live.reward(id, None), "numbers"),
        (lambda live, id: live.reward(id, 1e30), "too large"),
        (lambda live, id: live.end("b", [0, 0]), "No decision is of the episode 'b'"),
        (lambda live, id: live.end("a"), "Give last_obs"),
        (lambda live, id: live.end("a", terminated="False"), "true or false"),
        (lambda live, id: live.reward([id], {0: 5}), "as many"),
        (lambda live, id: live.record([0, 0], 3, episode="a"), "outside"),
        (lambda live, id: live.record([0, 0], 1, episode="a", action_prob=0), r"in \(0, 1]"),
        (lambda live, id: live.record([[0, 0]] * 2, [1], episode=["a", "a"]), "each of 2 rows"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(one_decision, call, message):
    live, id = one_decision
    with pytest.raises(tfrl.TfrlError, match=message):
        call(live, id)
    assert live.log()[["id", "reward_pending", "terminated"]].to_numpy().tolist() == [[id, True, False]]


@pytest.fixture(scope="module")
def one_decision(tmp_path_factory):
    with Live(dqn(), tmp_path_factory.mktemp("live")) as live:
        yield live, live.act([0, 0], episode="a").id


def test_what_cannot_go_live_is_refused_by_name(tmp_path):
    for learner, message in [
        (tfrl.PPO(observation_space=OBS, action_space=CHOICE), "PPO is on-policy"),
        (dqn().policy, "not a DQNPolicy"),
    ]:
        with pytest.raises(tfrl.ConfigError, match=message):
            Live(learner, tmp_path / "live")
    assert not (tmp_path / "live").exists()
    for options, message in [
        ({"folder": "ram://live"}, "local disk"),
        ({"folder": tmp_path, "default_reward": 1}, "needs wait"),
        ({"folder": tmp_path, "clock": lambda: "noon"}, "gives seconds"),
        ({"folder": tmp_path, "callbacks": Evaluate(10)}, "needs an environment"),
    ]:
        with pytest.raises(tfrl.ConfigError, match=message):
            Live(dqn(), **options)


def test_a_folder_or_a_learner_is_open_only_once(tmp_path):
    with Live(learner := dqn(), tmp_path / "a") as live:
        with pytest.raises(tfrl.CheckpointError, match="Another Live has .* open"):
            Live(dqn(), tmp_path / "a")
        with pytest.raises(tfrl.ConfigError, match="Another Live has this DQN"):
            Live(learner, tmp_path / "b")
        live.act([0, 0], episode=1)
    with pytest.raises(tfrl.TfrlError, match="is closed"):
        live.act([0, 0], episode=1)
    with Live(learner, tmp_path / "a") as live:
        assert len(live.log()) == 1


def test_a_learner_that_was_made_otherwise(tmp_path):
    Live(dqn(lr=0.01), tmp_path).close()
    for make, message in [
        (lambda: tfrl.TD3(observation_space=OBS, action_space=AMOUNT), "one TD3Policy"),
        (lambda: dqn(lr=0.01, observation_space=AMOUNT), "observation_space"),
        (lambda: dqn(lr=0.01, model={"fcnet_hiddens": [4]}), "another network"),
        (dqn, "saved with lr=0.01"),
    ]:
        with pytest.raises(tfrl.CheckpointError, match=message):
            Live(make(), tmp_path)
    with Live(dqn(lr=0.5, seed=None), tmp_path) as live:
        assert float(live.policy.optimizers["loss"].learning_rate) == 0.5


@pytest.mark.medium
def test_a_learner_that_has_learned_again_gives_way_to_the_folders(tmp_path):
    def make(**fields):
        data = tfrl.Dataset.record(None, "CartPole-v1", 100, seed=0)
        return tfrl.CQL(data=data, model={"fcnet_hiddens": [4]}, **fields).learn(3, progress=False)

    Live(first := make(lr=0.5), tmp_path).close()
    with Live(make(lr=0.25), tmp_path) as live:
        np.testing.assert_equal(live.policy.model.get_weights(), first.policy.model.get_weights())
        assert (int(live.policy.timestep), float(live.policy.optimizers["loss"].learning_rate)) == (3, 0.25)


def test_a_journal_and_a_checkpoint_that_do_not_belong_together(tmp_path):
    Live(plain_bandit(), tmp_path / "other").close()
    with Live(plain_bandit(), folder := tmp_path / "live") as live:
        shutil.copytree(folder / "checkpoint", tmp_path / "stale" / "checkpoint")
        live.reward(live.act([0, 0]).id, 1)
        live.learn()
    for source, message in [("other", "not that journal's latest"), ("stale", "not that journal's"), (None, "missing")]:
        shutil.rmtree(folder / "checkpoint")
        if source:
            shutil.copytree(tmp_path / source / "checkpoint", folder / "checkpoint")
        with pytest.raises(tfrl.CheckpointError, match=message):
            Live(plain_bandit(), folder)
    with pytest.raises(tfrl.CheckpointError, match="no journal.sqlite"):
        Live(plain_bandit(), tmp_path / "stale")


def test_a_file_that_is_newer_foreign_or_damaged_is_left_alone(tmp_path):
    Live(plain_bandit(), tmp_path).close()
    file = tmp_path / "journal.sqlite"
    for change, message in [
        ("user_version = 3", "Upgrade tfrl"),
        ("application_id = 1", "not a journal"),
        (None, "damaged"),
    ]:
        if change:
            (connection := sqlite3.connect(file)).execute(f"PRAGMA {change}")
            connection.close()
        else:
            file.write_bytes(b"x" * 5000)
        before = file.read_bytes()
        with pytest.raises(tfrl.CheckpointError, match=message):
            Live(plain_bandit(), tmp_path)
        assert file.read_bytes() == before

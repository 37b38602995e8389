"""The bandit tasks, and LinUCB and LinTS on them."""

import re
import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from bandit_support import same_state
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from probes import Constant

import tfrl
from tfrl.graph import compilation

pytestmark = pytest.mark.slow

IDS = [f"tfrl/{name}-v0" for name in ("SimpleContextualBandit", "LinearBandit", "WheelBandit", "ParametricItemReco")]


@pytest.mark.parametrize("env_id", IDS)
def test_tasks_are_seeded_and_regret_is_the_gap_to_the_best_arm(env_id):
    env = gymnasium.make(env_id, noise=0).unwrapped
    check_env(env, skip_render_check=True)
    for seed in range(5):
        steps = [(env.reset(seed=seed), env.step(arm))[1] for arm in range(env.action_space.n)]
        rewards, regrets = np.array([(step[1], step[4]["regret"]) for step in steps]).T
        np.testing.assert_allclose(regrets, rewards.max() - rewards)


def test_a_table_is_played_in_shuffled_order_without_gaps():
    env = tfrl.envs.ClassificationBanditEnv(np.arange(6)[:, None], list("ababab"), rewards=[[0, 5], [0, -15]])
    for turn, row in enumerate(np.random.default_rng(3).permutation(6)):
        assert env.reset(seed=None if turn else 3)[0] == [row]
        assert env.step(1)[1:] == ((-15, True, False, {"regret": 15}) if row % 2 else (5, True, False, {"regret": 0}))
    with pytest.raises(tfrl.DataError, match="labels has nan in row 1"):
        tfrl.envs.ClassificationBanditEnv([[1], [2]], [0, np.nan])


def test_the_wrapper_lists_every_combination_once_and_joins_the_mask():
    class Slate(gymnasium.Env):
        action_space = spaces.MultiDiscrete([2, 3], start=[1, -1])
        observation_space = spaces.Dict({"x": spaces.Discrete(1), "action_mask": spaces.MultiBinary(5)})

        def reset(self, *, seed=None, options=None):
            return {"x": 0, "action_mask": np.int8([0, 1, 1, 0, 1])}, {}

    env = tfrl.envs.MultiDiscreteToDiscreteActionWrapper(Slate())
    assert [env.action(n).tolist() for n in range(env.action_space.n)] == [[a, b] for a in (1, 2) for b in (-1, 0, 1)]
    obs, _ = env.reset()
    assert obs in env.observation_space and obs["action_mask"].tolist() == [0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(("name", "env_id"), [("LinUCB", IDS[3]), ("LinTS", IDS[1])])
def test_regret_levels_off(name, env_id):
    with getattr(tfrl, name)(env_id, seed=0) as algo:
        totals = [algo.train()["learners"]["cumulative_regret"] for _ in range(4)]
        assert algo.env_steps == 400 and 0 <= totals[3] - totals[2] < 0.25 * totals[0]
        assert algo.policy.get_state()["cumulative_regret"] == pytest.approx(totals[3])


def test_an_algorithm_resumes_also_with_an_added_arm(tmp_path):
    with tfrl.LinUCB(IDS[0], seed=0, num_envs=4) as algo:
        algo.learn(100, progress=False)
        assert algo.evaluate(episodes=10).mean_return == 10
        algo.policy.add_arm()
        algo.save(tmp_path / "run")
    with tfrl.load(tmp_path / "run") as resumed:
        assert resumed.env_steps == 100 and same_state(resumed.policy.get_state(), algo.policy.get_state())
        with pytest.raises(tfrl.DataError, match="action 3 is outside this environment's"):
            resumed.train()


def run_example(monkeypatch, capsys, script, *arguments):
    monkeypatch.setattr(compilation, "suits_xla", lambda *_: False)  # Compiling would take longer than these runs.
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / script), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*regret")
@pytest.mark.parametrize("from_files", [False, True])
def test_the_example_finds_a_better_policy_in_logs(monkeypatch, capsys, tmp_path, from_files):
    if from_files:  # In the Open Bandit Dataset's layout.
        kinds, items = np.random.default_rng(0).integers(2, size=(2, 400))
        rows = [
            f"{n},2019-11-24 00:01:03+00:00,{item},1,{int(item == kind)},0.5,u{kind},a,b,c"
            for n, (kind, item) in enumerate(zip(kinds, items, strict=True))
        ]
        header = ",timestamp,item_id,position,click,propensity_score," + ",".join(f"user_feature_{n}" for n in range(4))
        (tmp_path / "men.csv").write_text("\n".join([header, *rows]))
    out = run_example(monkeypatch, capsys, "bandit_from_logs.py", *[tmp_path] * from_files)
    assert float(re.search(r"DR +\S+ +(\S+)", out)[1]) > float(re.search(r"earned (\d\.\d+)", out)[1])
    assert 0 < float(re.search(r"propensity (\d\.\d+)", out)[1]) <= 1


def test_the_example_plots_regret(monkeypatch, capsys, tmp_path):
    out = run_example(monkeypatch, capsys, "bandit_regret_curves.py", "--steps", 20, "--out", tmp_path / "regret.png")
    assert out.count("after 20 rounds") == 3 and (tmp_path / "regret.png").read_bytes()[1:4] == b"PNG"


def test_an_environments_rewards_keep_all_their_digits():
    reward = 1e9 + 0.25
    with tfrl.LinUCB(lambda: Constant(0.0, lengths=[1], rewards=[reward]), model={"lambda_": 1e-12}) as bandit:
        assert bandit.env_runner_group.sample()["rewards"].tolist() == [reward]
        bandit.learn(2, progress=False)
        assert bandit.policy.scores([[0.0]]).max() == pytest.approx(reward, abs=0.01)

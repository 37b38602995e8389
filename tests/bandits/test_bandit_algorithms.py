"""LinUCB and LinTS on environments, and the examples."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from bandit_support import same_state
from probes import Constant

import tfrl
from tfrl.graph import compilation

pytestmark = pytest.mark.slow

IDS = [f"tfrl/{name}-v0" for name in ("SimpleContextualBandit", "LinearBandit", "WheelBandit", "ParametricItemReco")]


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

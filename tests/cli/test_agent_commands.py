"""The command line, with several agents."""

from pathlib import Path

import games
import pytest

import tfrl
from tfrl.cli.run_results import RESULT

pytestmark = pytest.mark.slow

SMALL = "--compile graph --seed 0 --model.fcnet-hiddens 4 --rollout-fragment-length 4 --num-envs 2 --total-steps 8"


def test_a_callable_of_ones_own_with_a_policy_for_each_kind_of_agent(cli):
    assert "right_0" in cli(f"train ppo games:wide_cues --out run {SMALL}")
    assert sorted(each.parent.name for each in Path("run/saved_model").glob("*/*model.pb")) == ["left", "right"]
    cli("train ppo games:wide_cues --out run --resume --total-steps 16")
    assert "games:wide_cues" in cli("evaluate run", 1)
    with tfrl.load("run/checkpoint", "games:wide_cues") as ppo:
        assert ppo.env_steps == 16
        assert str(ppo.evaluate(7)) in cli("evaluate run --env games:wide_cues --episodes 7")
        Path("run", RESULT).unlink()
        assert str(ppo.evaluate(7)) in cli("evaluate run --env games:wide_cues --episodes 7")
    cli("export run one --policy-id right")
    cli("export run --format onnx")
    assert all(Path(each).exists() for each in ("one/saved_model.pb", "run/onnx/left.onnx", "run/onnx/right.onnx"))
    assert "need a folder" in cli("export run both.onnx", 1)
    assert "several policies" in cli("record run --env games:wide_cues --out data", 1)
    cli(f"train ppo games:Cues --out run --overwrite {SMALL}")
    assert Path("run/saved_model/saved_model.pb").exists()
    assert not Path("run/saved_model/left").exists()


def test_several_policies_go_where_a_server_finds_them_and_ids_stay_text(cli):
    policies = dict(zip(games.OddIds.possible_agents, ["a.onnx", "b"], strict=True))
    with tfrl.PPO(games.OddIds, policy_mapping_fn=policies, compile="graph", model={"fcnet_hiddens": [4]}) as ppo:
        ppo.export("models/1")
        ppo.export("plain")
        ppo.save("run/checkpoint")
        assert str(ppo.evaluate(1)).isprintable()
    assert "models/a.onnx/2, models/b/2" in cli("export run models/2")
    cli("export run --policy-id a.onnx")
    versions = [f"models/{name}/{number}" for name in policies.values() for number in (1, 2)]
    found = sorted(str(each.parent) for each in Path().rglob("saved_model.pb"))
    assert found == [*versions, "plain/a.onnx", "plain/b", "run/saved_model/a.onnx"]
    printed = cli(f"train ppo games:OddIds --out odd {SMALL}") + cli("evaluate odd --env games:OddIds")
    assert printed.count(r"\x1b[2J") == 2 and "\x1b" not in printed


def test_one_of_pettingzoos_games_has_its_preset_and_needs_no_naming_again(cli):
    mapping = "--policy-mapping-fn '{player_1: x, player_2: o}' --policies-to-train '[x]'"
    assert "from the preset" in cli(f"train ppo classic/tictactoe-v3 --out run {SMALL} {mapping}")
    assert "player_2" in cli("evaluate run --video game.gif")
    assert Path("game.gif").stat().st_size
    assert "PettingZoo" in cli("record --random --env games:Cues --out data", 1)

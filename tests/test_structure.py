"""Built-in code has no privileges, and the types that an editor sees are real."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PUBLIC = ("tfrl", "tfrl.callbacks", "tfrl.envs", "tfrl.exploration", "tfrl.losses", "tfrl.models", "tfrl.ope")


def private_names(source):
    """What a file takes from tfrl that no public `__all__` lists, and the private members that it touches."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name.startswith("tfrl") and each.name not in PUBLIC)
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("tfrl")):
            known = importlib.import_module(node.module).__all__ if node.module in PUBLIC else ()
            yield from (each.name for each in node.names if each.name not in known)
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            module = owner if owner in PUBLIC else f"tfrl.{owner}"
            is_unlisted = module in PUBLIC and node.attr not in importlib.import_module(module).__all__
            if is_unlisted or re.match("_[^_]|get_parts", node.attr):
                yield node.attr


@pytest.mark.parametrize(
    "source",
    ["from tfrl.graph import seeds", "from tfrl import nests", "import tfrl.nests", "tfrl.nests", "losses.tf", "a._b"],
)
def test_the_check_finds_each_way_to_a_private_name(source):
    assert list(private_names(source))


@pytest.mark.parametrize(
    "file", [*ROOT.glob("tfrl/algorithms/*.py"), *ROOT.glob("examples/*.py")], ids=lambda file: file.name
)
def test_algorithms_and_examples_use_public_names_only(file):
    assert list(private_names(file.read_text())) == []


@pytest.mark.parametrize("package", ["envs", "exploration", "models"])
def test_a_stub_shows_type_checkers_the_names_that_load(package):
    imports = ast.walk(ast.parse((ROOT / "tfrl" / package / "__init__.pyi").read_text()))
    shown = [node.name for node in imports if isinstance(node, ast.alias)]
    assert sorted(shown) == sorted(importlib.import_module(f"tfrl.{package}").__all__)


PROGRAM = """
import gymnasium
import tfrl

ppo = tfrl.PPO("CartPole-v1").learn(10)
print(ppo.config.clip_param, ppo.policy.config.num_epochs, ppo.policy.kl_coeff, ppo.policy.compute_actions([]))
print(ppo.config.clip_parm)  # wrong
print(ppo.policy.config.clip_parm)  # wrong
ppo.policy.compute_action([])  # wrong
tfrl.PPOConfig().clip_parm = 0.1  # wrong
dqn = tfrl.DQN.from_preset("CartPole-v1")
print(dqn.config.double_q, dqn.policy.scores([]), dqn.policy.target_model, dqn.replay.sample(1).count)
print(dqn.config.clip_param)  # wrong
space = gymnasium.spaces.Discrete(2)
print(tfrl.DQNPolicy(space, space).scores([]), tfrl.SAC().policy.log_alpha, tfrl.LinTS().policy.top_k([], 1))
print(tfrl.DQNPolicy(space, space).learn_on_batch({})["learner_stat"])  # wrong


def stats(policy: tfrl.Policy[tfrl.PPOConfig], batch: tfrl.SampleBatch) -> dict[str, float]:
    return {"a": policy.config.lambda_, "b": policy.config.lamda}  # wrong


class Mine(tfrl.callbacks.Callback):
    def on_sample(self, algorithm: tfrl.Algorithm, fragment: tfrl.SampleBatch) -> None: ...


print(tfrl.build_tf_policy("Mine", stats_fn=stats)(space, space).config.lambda_)
tfrl.build_tf_policy("Mine", postprocess_fn=lambda policy, batch: batch.cont)  # wrong
tfrl.build_tf_policy("Mine", loss_fn=stats)  # wrong
"""


@pytest.mark.slow
def test_mypy_finds_a_users_slips_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = subprocess.run([sys.executable, "-m", "mypy", tmp_path / "program.py"], cwd=ROOT, capture_output=True)
    found = {int(line) for line in re.findall(rb"program.py:(\d+): error", result.stdout)}
    assert found == {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, result.stdout

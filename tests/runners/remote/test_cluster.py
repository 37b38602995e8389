"""Starting, joining and leaving Ray."""

import json
import os
import signal
import socket
import subprocess
import sys
import types

import numpy as np
import psutil
import pytest
from ray_support import is_running, until

import tfrl
from tfrl.runners.remote import cluster
from tfrl.runners.remote.cluster import Connection, ray

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, sys
import gymnasium, numpy as np, tfrl

class Here(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (4,)), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.float32), {}
    def step(self, action):
        return np.zeros(4, np.float32), 1.0, True, False, {}

gymnasium.register("Here-v0", entry_point="__main__:Here")
Mine = tfrl.DQNPolicy.with_updates("Mine", extra_action_out_fn=lambda _, batch, out: {"mine": batch["obs"] + 7})
before = dict(os.environ)
dqn = tfrl.load(sys.argv[1], env="Here-v0", policy_class=Mine, num_env_runners=1)
group = dqn.env_runner_group
found = group.foreach_env_runner(lambda runner: (float(runner.policy.exploration.epsilon), os.environ["HOME"]))
print(json.dumps([found[0], float(group.sample()["mine"].mean()), dict(os.environ) == before]), flush=True)
while True:
    group.sample()
"""


def test_a_script_on_a_private_ray_from_start_to_ctrl_c(tmp_path):
    exploration = {"initial_epsilon": 1.0, "final_epsilon": 0.1, "epsilon_timesteps": 10_000}
    with tfrl.DQN("CartPole-v1", exploration_config=exploration, num_envs=50) as dqn:
        dqn.env_runner_group.sample(num_steps=5000)
        dqn.save(tmp_path / "saved")
        box = dqn.policy.observation_space
    script = SCRIPT.replace("-9, 9, (4,)", f"*np.float32({[box.low.tolist(), box.high.tolist()]})")
    (tmp_path / "script.py").write_text("from math import inf\n" + script)
    # Without Ray's switches, so that it is tfrl that keeps to loopback.
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [sys.executable, tmp_path / "script.py", tmp_path / "saved"]
    with subprocess.Popen(
        command,
        env=env | {"HOME": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        try:
            (epsilon, home), mine, same_environment = json.loads(next(x for x in driver.stdout if x[:2] == "[["))
            processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
            sockets = [each for process in processes for each in process.net_connections("inet")]
            ray_home = processes[1].environ()["HOME"]
            assert os.path.exists(f"{ray_home}/ray_bootstrap_config.yaml")
            os.killpg(driver.pid, signal.SIGINT)
            ending = driver.communicate(timeout=100)[0]
            print(ending)
        finally:
            driver.kill()
    assert driver.returncode != 0 and "\nKeyboardInterrupt" in ending, ending
    assert (epsilon, home, mine, same_environment) == (pytest.approx(0.55), str(tmp_path), 7, True)
    addresses = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    assert len(processes) > 3 and not any(map(is_running, processes))
    assert not os.path.exists(ray_home) and not (tmp_path / ".ray").exists()


KILLED = """
import time
from tfrl.runners.remote.cluster import Connection, ray

class Busy:
    def hang(self):
        time.sleep(600)

connection = Connection(None)
actor = ray.remote(Busy).remote()
ray.get(actor.__ray_ready__.remote())
actor.hang.remote()
print("ready", flush=True)
time.sleep(600)
"""


def test_a_private_ray_does_not_outlive_a_driver_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", KILLED], stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert "ready\n" in driver.stdout
            processes = psutil.Process(driver.pid).children(recursive=True)
            (home,) = {each.environ()["HOME"] for each in processes if "raylet" in each.name()}
        finally:
            driver.kill()
    assert len(processes) > 3
    until(lambda: not any(map(is_running, processes)) and not os.path.exists(home), seconds=60)


def test_on_windows_no_private_ray_starts(monkeypatch):
    monkeypatch.setattr(cluster, "sys", types.SimpleNamespace(platform="win32", modules=sys.modules))
    with pytest.raises(tfrl.ConfigError, match="On Windows"):
        Connection(None)
    assert not ray.is_initialized()


def test_closing_a_private_ray_leaves_the_process_as_it_was():
    before = dict(os.environ), signal.getsignal(signal.SIGTERM), set(psutil.Process().children())
    connection = Connection(None)
    started = set(psutil.Process().children(recursive=True)) - before[2]
    connection.close()
    assert started and not any(map(is_running, started)) and not ray.is_initialized()
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM), set(psutil.Process().children())) == before


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "127.0.0.1:port", "unused"])
def test_an_address_that_leads_to_no_cluster_is_an_error(address):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(tfrl.ConfigError, match="ray_address"):
            Connection(address.replace("unused", f"127.0.0.1:{unused.getsockname()[1]}"))
    assert not ray.is_initialized()


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    for name in [name for name in sys.modules if name.startswith("tfrl.runners.remote.")]:
        monkeypatch.delitem(sys.modules, name)
    for algorithm in (tfrl.PPO, tfrl.ApexDQN):
        with pytest.raises(tfrl.MissingExtraError, match=r"tfrl\[ray\]"):
            algorithm("CartPole-v1", num_env_runners=1)


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    from ray.cluster_utils import Cluster

    tmp_path = tmp_path_factory.mktemp("home")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "worker_niceness": 0}
    with cluster._environment(cluster._LOOPBACK_ONLY | {"HOME": str(tmp_path)}):
        nodes = Cluster(True, head_node_args=node | {"include_dashboard": False, "_system_config": quick})
        try:
            yield nodes, nodes.add_node(**node)
        finally:
            nodes.shutdown()


def test_a_ray_of_the_users_is_used_and_left_running(two_nodes):
    ray.init(address=two_nodes[0].address)
    try:
        with pytest.raises(tfrl.ConfigError, match="cluster is too small .* 2 CPUs"):
            tfrl.PPO("CartPole-v1", num_env_runners=9)
        assert ray.is_initialized()
        connection = Connection(None)
    finally:
        ray.shutdown()
    with pytest.raises(tfrl.TfrlError, match="Ray was shut down"):
        connection.check_open()


@pytest.mark.filterwarnings("ignore:The (environment runner|replay shard)")
def test_training_goes_on_when_a_node_is_removed(two_nodes):
    nodes, second = two_nodes
    settings = {"model": {"fcnet_hiddens": [8]}, "learning_starts": 100, "training_intensity": 4}
    settings |= {"num_env_runners": 2, "num_replay_buffer_shards": 2, "min_sample_timesteps_per_reporting": 200}
    with tfrl.ApexDDPG("tfrl/Pendulum-v1", ray_address=nodes.address, **settings, seed=0) as apex:
        group, here = apex.env_runner_group, ray.get_runtime_context().get_node_id()

        def node_of(_):
            return sys.modules["ray"].get_runtime_context().get_node_id()

        assert set(group.foreach_env_runner(node_of)) == {here, second.node_id}
        assert {ray.get(shard.actor.__ray_call__.remote(node_of)) for shard in apex.trainer.replay.members} == {here}
        apex.train()
        nodes.remove_node(second, allow_graceful=False)
        until(lambda: apex.metrics.peek(("env_runners", "num_restarts_lifetime")), apex.train)
        assert group.foreach_env_runner(node_of) == [here, here]
        scales = group.foreach_env_runner(lambda runner: float(runner.policy.exploration.scale))
        np.testing.assert_allclose(scales, [0.4, 0.4**8], rtol=1e-6)
        updates = apex.metrics.peek(("learners", "num_updates_lifetime"))
        assert apex.train()["learners"]["num_updates_lifetime"] > updates
        assert np.isfinite(apex.evaluate(1).mean_return)
    assert not ray.is_initialized() and nodes.head_node.remaining_processes_alive()

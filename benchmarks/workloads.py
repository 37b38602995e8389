"""What the speed benchmark runs. Settings carry tfrl's names; each contestant translates them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str  # Peers get the same id without "tfrl/".
    settings: dict[str, Any]
    peers: tuple[str, ...]
    # The second iteration is the first whose inputs come from an earlier one, so it may compile again.
    warm_up_iterations: int = 2
    as_command: bool = False  # In a process that is set up as `tfrl train` sets up its own.


def _ppo(envs: int, steps: int, minibatch: int, epochs: int, model: dict[str, Any]) -> dict[str, Any]:
    return {
        "num_envs": envs,
        "rollout_fragment_length": steps,
        "minibatch_size": minibatch,
        "num_epochs": epochs,
        "lr": 3e-4,
        "gamma": 0.99,
        "lambda_": 0.95,
        "clip_param": 0.2,
        "entropy_coeff": 0.01,
        "vf_loss_coeff": 0.5,
        "grad_clip": 0.5,
        "model": model,
    }


def _off_policy(hiddens: list[int], **changes: Any) -> dict[str, Any]:
    """Stable-Baselines3's defaults for TD3 and SAC, but with 32 updates on 256 rows after each 32 steps."""
    return {
        "num_envs": 1,
        "rollout_fragment_length": 32,
        "train_batch_size": 256,
        "training_intensity": 256,
        "learning_starts": 96,
        "replay_capacity": 1_000_000,
        "tau": 0.005,
        "gamma": 0.99,
        "n_step": 1,
        "prioritized_replay": False,
        "model": {"fcnet_hiddens": hiddens, "fcnet_activation": "relu"},
        **changes,
    }


_DENSE = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
# A sequence is as long as a fragment, because RecurrentPPO cannot backpropagate through less.
_LSTM = {**_DENSE, "fcnet_hiddens": [64], "use_lstm": True, "lstm_cell_size": 64, "max_seq_len": 32}
_NATURE_CNN = {"vf_share_layers": True}  # Both libraries choose this network for 84x84 images.
_DQN = _off_policy(
    [256, 256],
    rollout_fragment_length=256,
    train_batch_size=64,
    training_intensity=32,  # 128 updates per 256 steps
    learning_starts=1_000,
    replay_capacity=100_000,
    lr=2.3e-3,
    tau=1.0,
    target_network_update_freq=256,
    grad_clip=10.0,
    double_q=False,
    dueling=False,
)

_SB3_PPO = _ppo(1, 2048, 64, 10, _DENSE) | {"entropy_coeff": 0.0}
_SMALL_SAC = _off_policy([64, 64], lr=3e-4, train_batch_size=100, training_intensity=100)
# Rejax takes one step of each environment between its updates, and its DQN has no other size than 64x64.
_EACH_STEP = {"rollout_fragment_length": 1, "learning_starts": 2_048, "replay_capacity": 131_072, "lr": 3e-4}
_TENSOR_DQN = _DQN | _off_policy([64, 64], **_EACH_STEP, num_envs=8, training_intensity=32, tau=1.0, double_q=True)
_TENSOR_SAC = _off_policy([64, 64], **_EACH_STEP)

WORKLOADS = {
    "ppo-one-env": Workload("PPO", "CartPole-v1", _SB3_PPO, ("sb3",)),
    "ppo-4-epochs": Workload("PPO", "CartPole-v1", _ppo(8, 128, 256, 4, _DENSE), ("sb3",)),
    "ppo-20-epochs": Workload("PPO", "CartPole-v1", _ppo(8, 32, 256, 20, _DENSE), ("sb3",)),
    "ppo-lstm": Workload("PPO", "CartPole-v1", _ppo(8, 32, 256, 20, _LSTM), ("sb3",)),
    "ppo-breakout": Workload(
        "PPO", "ALE/Breakout-v5", _ppo(8, 128, 256, 4, _NATURE_CNN), ("sb3",), warm_up_iterations=1, as_command=True
    ),
    "dqn": Workload("DQN", "CartPole-v1", _DQN, ("sb3",)),
    "sac-small": Workload("SAC", "Pendulum-v1", _SMALL_SAC, ("sbx",)),
    "sac": Workload("SAC", "Pendulum-v1", _off_policy([256, 256], lr=3e-4), ("sbx",)),
    "td3": Workload("TD3", "Pendulum-v1", _off_policy([400, 300], lr=1e-3), ("sbx",)),
    "ppo-tensor": Workload("PPO", "tfrl/CartPole-v1", _ppo(8, 128, 256, 4, _DENSE), ("rejax",)),
    "ppo-tensor-wide": Workload("PPO", "tfrl/CartPole-v1", _ppo(64, 128, 2048, 4, _DENSE), ("rejax",)),
    "dqn-tensor": Workload("DQN", "tfrl/CartPole-v1", _TENSOR_DQN, ("rejax",)),
    "sac-tensor": Workload("SAC", "tfrl/Pendulum-v1", _TENSOR_SAC, ("rejax",)),
}
# These have no peer: they are for `--normalizers`, and for `--against`, in which each checkout has its own defaults.
_TASKS = {"PPO": "CartPole-v1", "DQN": "CartPole-v1", "DDPG": "Pendulum-v1", "TD3": "Pendulum-v1", "SAC": "Pendulum-v1"}
_WITH_ALL = {"n_step": 3, "prioritized_replay": True, "normalize_observations": True, "normalize_rewards": True}
DEFAULTS = {f"{name.lower()}-default": Workload(name, env, {}, ()) for name, env in _TASKS.items()}
DEFAULTS |= {f"{name.lower()}-with-all": Workload(name, _TASKS[name], _WITH_ALL, ()) for name in ("DQN", "SAC")}

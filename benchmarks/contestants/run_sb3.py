"""Stable-Baselines3, and sb3-contrib's RecurrentPPO where the model has an LSTM."""

from typing import Any

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.vec_env import VecFrameStack

from . import stopwatch

_ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


class DenseEncoder(BaseFeaturesExtractor):
    """Dense layers before the LSTM, as in tfrl. RecurrentPPO's own `net_arch` comes after it."""

    def __init__(self, observation_space: Any, net_arch: list[int], activation_fn: Any) -> None:
        super().__init__(observation_space, net_arch[-1])
        self.layers = torch.nn.Sequential(*create_mlp(observation_space.shape[0], 0, net_arch, activation_fn))

    def forward(self, obs: Any) -> Any:
        return self.layers(obs)


def make_envs(env_id: str, num_envs: int, seed: int) -> Any:
    if not env_id.startswith("ALE/"):
        return make_vec_env(env_id, num_envs, seed)
    # The wrappers skip 4 frames. Left at its default, the game would skip 4 within each of those.
    return VecFrameStack(make_atari_env(f"ale_py:{env_id}", num_envs, seed, env_kwargs={"frameskip": 1}), 4)


def _dense(model: dict[str, Any]) -> dict[str, Any]:
    return {"net_arch": model["fcnet_hiddens"], "activation_fn": _ACTIVATIONS[model["fcnet_activation"]]}


def _ppo(envs: Any, settings: dict[str, Any], seed: int) -> Any:
    model = settings["model"]
    kind: Any = sb3.PPO
    images = len(envs.observation_space.shape) == 3
    if images:
        policy, network = "CnnPolicy", {"share_features_extractor": model["vf_share_layers"]}
    elif model["vf_share_layers"]:
        raise ValueError("This comparison gives the actor and the critic dense layers of their own.")
    elif model.get("use_lstm"):
        from sb3_contrib import RecurrentPPO

        kind, policy = RecurrentPPO, "MlpLstmPolicy"
        network = {
            "features_extractor_class": DenseEncoder,
            "features_extractor_kwargs": _dense(model),
            "share_features_extractor": False,
            "lstm_hidden_size": model["lstm_cell_size"],
            "net_arch": [],
        }
    else:
        policy, network = "MlpPolicy", _dense(model)
    return kind(
        policy,
        envs,
        n_steps=settings["rollout_fragment_length"],
        batch_size=settings["minibatch_size"],
        n_epochs=settings["num_epochs"],
        learning_rate=settings["lr"],
        gamma=settings["gamma"],
        gae_lambda=settings["lambda_"],
        clip_range=settings["clip_param"],
        ent_coef=settings["entropy_coeff"],
        vf_coef=settings["vf_loss_coeff"],
        max_grad_norm=settings["grad_clip"] or float("inf"),
        policy_kwargs=network,
        seed=seed,
    )


def off_policy_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    rows = settings["num_envs"] * settings["rollout_fragment_length"] * settings["training_intensity"]
    return {
        "train_freq": settings["rollout_fragment_length"],
        "gradient_steps": rows // settings["train_batch_size"],
        "batch_size": settings["train_batch_size"],
        "learning_starts": settings["learning_starts"],
        "buffer_size": settings["replay_capacity"],
        "learning_rate": settings["lr"],
        "tau": settings["tau"],
        "gamma": settings["gamma"],
        "n_steps": settings["n_step"],
    }


def _off_policy(name: str, envs: Any, settings: dict[str, Any], seed: int) -> Any:
    further = {}
    if name == "DQN":
        further = {
            "target_update_interval": settings["target_network_update_freq"],
            "max_grad_norm": settings["grad_clip"],
            # SB3 skips the network when it explores, so time it as it acts for most of a real run.
            "exploration_initial_eps": 0.05,
        }
    arguments = off_policy_arguments(settings) | further
    return getattr(sb3, name)("MlpPolicy", envs, policy_kwargs=_dense(settings["model"]), seed=seed, **arguments)


def main() -> None:
    job = stopwatch.read_job()
    settings, seed = job["settings"], job["seed"]
    torch.set_num_threads(job["threads"])
    envs = make_envs(job["env"].removeprefix("tfrl/"), settings["num_envs"], seed)
    if job["algorithm"] == "PPO":
        algorithm = _ppo(envs, settings, seed)
    else:
        algorithm = _off_policy(job["algorithm"], envs, settings, seed)

    def learn(steps: int) -> int:
        return int(algorithm.learn(steps, reset_num_timesteps=False).num_timesteps)

    result = stopwatch.time_learning(job, learn)
    parameters = algorithm.policy.named_parameters()
    result["parameters"] = sum(value.numel() for name, value in parameters if "target" not in name)
    stopwatch.report(result, ["stable-baselines3", "sb3-contrib", "torch", "gymnasium"])


if __name__ == "__main__":
    main()

"""The default models, alone and under a PPO loss, on vectors, categories and images."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probes import TINY, TINY_LSTM, box, samples

import tfrl

pytestmark = pytest.mark.slow

SMALL_FILTERS = {"conv_filters": [[4, 8, 8], [4, 4, 4]]}


@pytest.mark.parametrize("lstm", [False, True], ids=["feedforward", "LSTM"])
@pytest.mark.parametrize(
    ("env_id", "width"),
    [("CartPole-v1", 2), ("Pendulum-v1", 2), ("FrozenLake-v1", 4), ("ale_py:ALE/Breakout-v5", 4)],
)
def test_the_three_passes_agree_without_a_policy(env_id, width, lstm):
    with gymnasium.make(env_id) as env:  # Breakout's frames are raw here: 210 x 160 x 3.
        model = tfrl.models.ActorCritic(env.observation_space, env.action_space, {"use_lstm": lstm})
        obs = samples(env.observation_space, 6)
    assert isinstance(model, tfrl.RLModule)
    state = {"state_in": [np.stack([part] * 6) for part in model.get_initial_state()]} if lstm else {}
    assert bool(model.get_initial_state()) == lstm
    inputs = model.forward_inference({"obs": obs} | state)["action_dist_inputs"]
    assert inputs.shape == (6, width)
    assert model.compute_values({"obs": obs} | state).shape == (6,)
    np.testing.assert_allclose(model.forward_exploration({"obs": obs} | state)["action_dist_inputs"], inputs)
    trained = model.forward_train({"obs": obs[:, None] if lstm else obs} | state)["action_dist_inputs"]
    np.testing.assert_allclose(trained[:, 0] if lstm else trained, inputs, atol=1e-6)
    for phase in ("inference", "exploration", "train"):
        dist = getattr(model, f"get_{phase}_action_dist_cls")().from_logits(inputs)
        assert dist.logp(dist.sample()).shape == (6,)


@pytest.mark.parametrize("lstm", [False, True], ids=["feedforward", "LSTM"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "ale_py:ALE/Breakout-v5"])
def test_a_ppo_loss_reaches_every_variable(env_id, lstm):
    model = {"use_lstm": True, "max_seq_len": 4} if lstm else {}
    # With centring, a few steps whose rewards are all alike would give the actor no advantages.
    with tfrl.PPO(env_id, model=model, num_envs=2, compile="eager", seed=0, normalize_rewards=False) as ppo:
        gradients, _ = ppo.policy.compute_gradients(ppo.env_runner_group.sample(num_steps=12))
    assert len(gradients) == len(ppo.policy.model.trainable_variables)
    assert all(np.isfinite(each).all() and each.any() for each in gradients)


@pytest.mark.parametrize("lstm", [False, True], ids=["feedforward", "LSTM"])
def test_atari_trains_compiled_on_standard_frames(lstm):
    model = SMALL_FILTERS | ({"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 2} if lstm else {})
    sizes = {"num_envs": 2, "rollout_fragment_length": 4, "num_epochs": 1, "minibatch_size": 4}
    with tfrl.PPO("ale_py:ALE/Breakout-v5", model=model, seed=0, **sizes) as ppo:
        space = ppo.policy.observation_space
        assert (sorted(space.shape), space.dtype, ppo.config.clip_rewards) == ([4, 84, 84], np.uint8, True)
        stats = ppo.train()["learners"]
    assert stats["num_updates"] == 2 and stats["grad_norm"] > 0


def test_atari_scores_are_whole_games_unclipped():
    settings = {"model": SMALL_FILTERS, "num_envs": 1, "compile": "graph", "seed": 0}
    with tfrl.PPO("ale_py:ALE/SpaceInvaders-v5", env_config={"episodic_life": True}, **settings) as ppo:
        batch = ppo.env_runner_group.sample(num_episodes=3)
        logged = ppo.metrics.peek("env_runners")
    assert (batch["terminateds"].sum(), logged["num_episodes"]) == (3, 1)
    assert set(batch["rewards"]) == {0, 1}
    assert logged["episode_return_mean"] >= 5 * batch["rewards"].sum()  # The cheapest invader pays 5.


@pytest.mark.parametrize("shape", [(7, 7, 3), (84, 84, 4), (4, 84, 84), (84, 84), (5, 200, 1), (13, 36, 3)])
def test_any_image_gets_convolutions(shape):
    space = box(*shape, low=0, high=255, dtype=np.uint8)
    model = tfrl.models.ActorCritic(space, spaces.Discrete(3), {})
    assert any(len(each.shape) == 4 for each in model.weights)
    assert model.count_params() < 5_000_000
    assert model.forward_inference({"obs": samples(space, 2)})["action_dist_inputs"].shape == (2, 3)


def test_minigrid_needs_no_wrapper():
    sizes = {"num_envs": 1, "rollout_fragment_length": 4, "num_epochs": 1}
    with tfrl.PPO("minigrid:MiniGrid-Empty-5x5-v0", model=TINY, compile="eager", **sizes) as ppo:
        assert ppo.train()["learners"]["grad_norm"] > 0


def test_the_model_config_shapes_the_network():
    def kernels(**config):
        model = tfrl.models.ActorCritic(box(3), spaces.Discrete(2), {"fcnet_hiddens": [5, 7]} | config)
        return sorted(tuple(each.shape) for each in model.weights if len(each.shape) == 2)

    assert kernels(vf_share_layers=True) == [(3, 5), (5, 7), (7, 1), (7, 2)]
    assert kernels(vf_share_layers=False) == [(3, 5), (3, 5), (5, 7), (5, 7), (7, 1), (7, 2)]
    vpg = tfrl.VPGPolicy(box(3), spaces.Discrete(2))
    assert [each.shape for each in vpg.model.get_weights()] == [(3, 64), (64,), (64, 2), (2,)]
    with pytest.raises(tfrl.ConfigError, match="conv_filters"):
        tfrl.models.ActorCritic(box(7, 7, 3), spaces.Discrete(2), {"conv_filters": [[4, 8, 4]]})


def test_a_sequence_equals_its_steps_one_by_one():
    model, obs = tfrl.models.ActorCritic(box(3), box(1), TINY_LSTM), samples(box(5, 3), 2)
    state = [np.stack([part] * 2) + 0.5 for part in model.get_initial_state()]
    whole = model.forward_train({"obs": obs, "state_in": state})
    for step in range(5):
        out = model.forward_exploration({"obs": obs[:, step], "state_in": state})
        np.testing.assert_allclose(out["action_dist_inputs"], whole["action_dist_inputs"][:, step], atol=1e-6)
        state = out["state_out"]
    np.testing.assert_allclose(state, whole["state_out"], atol=1e-6)

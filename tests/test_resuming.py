"""Resuming with any one field changed is right, or refused. The cases come from the configs themselves."""

import functools
import warnings

import gymnasium
import numpy as np
import pytest
from probes import TINY, Constant, Counter, assert_identical, box, differ, transitions

import tfrl
from tfrl import registry
from tfrl.config.options import same_setting

pytestmark = pytest.mark.slow

KEPT, REFUSED, WARNED = "takes effect, and what was learned is kept", "is refused", "warns"
RAY = "needs Ray, and is tested with it"
# For each field: another value, and what resuming with it does. A new field needs a line here.
DECISIONS = {
    KEPT: {
        "seed": 1,
        "total_steps": 7,
        "num_envs": 3,
        "rollout_fragment_length": 3,
        "sample_timeout_s": 9.0,
        "compile": "graph",
        "max_num_env_runner_restarts": 1,
        "gamma": 0.5,
        "lr": 0.125,
        "grad_clip": 3.0,
        "log_dir": "logs",
        "checkpoint_every": 5,
        "metrics_num_episodes_for_smoothing": 2,
        "action_mask_from_info": False,
        "exploration_config": {"random_timesteps": 99},
        "gym_env_vectorize_mode": "async",
        "replay_capacity": 99,
        "learning_starts": 2,
        "train_batch_size": 2,
        "training_intensity": 2.0,
        "n_step": 2,
        "cut_last_sample": True,
        "separate_critic_clip": True,
        "saturation_penalty": 0.5,
        "tau": 0.5,
        "target_network_update_freq": 3,
        "prioritized_replay": False,
        "prioritized_replay_alpha": 0.3,
        "prioritized_replay_beta": 0.9,
        "prioritized_replay_eps": 0.01,
        "min_sample_timesteps_per_reporting": 2,
        "min_time_s_per_reporting": 0.001,
        "double_q": False,
        "huber_threshold": 2.0,
        "actor_lr": 0.25,
        "critic_lr": 0.25,
        "policy_delay": 3,
        "smooth_target_policy": False,
        "target_noise": 0.3,
        "target_noise_clip": 0.1,
        "initial_alpha": 0.5,
        "alpha_lr": 0.25,
        "target_entropy": -3.0,
        "probability_floor": 0.1,
        "half_life": 50.0,
        "reward_range": (-9.0, 9.0),
        "num_episodes_per_train_batch": 2,
        "standardize_returns": False,
        "report_mean_weights": False,
        "num_epochs": 2,
        "minibatch_size": 2,
        "lambda_": 0.5,
        "clip_param": 0.5,
        "vf_loss_coeff": 1.0,
        "entropy_coeff": 0.5,
        "vf_clip_param": 1.0,
        "standardize_advantages": False,
        "kl_coeff": 0.5,
        "kl_target": 0.5,
        "early_stop_kl": 1.0,
        "vtrace_clip_rho_threshold": 2.0,
        "clip_around": "learner",
        "held_out_fraction": 0.0,
        "expectile": 0.9,
        "advantage_coeff": 2.0,
        "advantage_baseline": "value",
        "max_weight": 5.0,
        "critic_shrinkage": 0.5,
        "reach": 0.3,
        "alpha": 1.5,
        "critic_bc_coeff": 0.1,
        "temperature": 1.0,
        "value_range": 9.0,
        "model.max_seq_len": 2,
        "model.custom_model_config": {"mine": 1},
    },
    REFUSED: {
        "normalize_observations": False,
        "normalize_rewards": False,
        "legacy_normalizers": True,
        "dueling": False,
        "hindsight": True,
        "centralized_critic": True,
        "twin_q": False,
        "num_atoms": 5,
        "constraints": {"step": 2.0},  # Replay holds no costs. See test_constraints.py for what can change.
        "critic_layer_norm": True,
        "action_range": [[-0.5, 0.5]],
        "clip_rewards": 0.5,
        "model.fcnet_hiddens": [9],
        "model.fcnet_activation": "elu",
        "model.conv_filters": [[2, 1, 1]],
        "model.use_lstm": False,
        "model.lstm_cell_size": 5,
        "model.vf_share_layers": True,
        "model.lambda_": 2.0,
        "model.intercept": False,
        "model.features": "kernel",
        "model.channels": "first",
        "model.legacy_images": True,
        "model.embeddings": {"user": 2},
        "model.max_lengths": {"items": 2},
        "env_config": {"lengths": [2]},  # Replay holds rows of the other task.
    },
    WARNED: {
        "hindsight_share": 0.5,  # These two have no use in these runs. See test_goals.py and test_recurrent_replay.py.
        "burn_in": 2,
        "model.log_std_init": -1.0,
        "model.post_fcnet_hiddens": [3],
        "model.refit_every": 7,
        "model.refit_rows": 7,
    },
    RAY: dict.fromkeys(
        "num_env_runners ray_address max_weight_sync_delay num_replay_buffer_shards worker_side_prioritization "  # noqa: SIM905
        "replay_buffer_shards_colocated_with_driver learner_queue_size max_requests_in_flight_per_sampler_worker "
        "max_requests_in_flight_per_replay_worker timeout_s_sampler_manager timeout_s_replay_manager "
        "max_policy_lag".split()
    ),
}
BY_FIELD = {name: (outcome, value) for outcome, values in DECISIONS.items() for name, value in values.items()}
OWN_ARGUMENTS = {"env", "policy_class", "data"}  # See test_resume.py, test_loading.py and test_offline.py.
OWN_ARGUMENTS |= {"policies", "policy_mapping_fn", "policies_to_train", "model.state_space"}  # test_several_agents.py.

REPLAY = {"model": TINY, "learning_starts": 0, "train_batch_size": 4, "training_intensity": 0.5, "num_envs": 2}
REPLAY |= {"rollout_fragment_length": 2, "min_sample_timesteps_per_reporting": 0, "prioritized_replay": True}
REPLAY |= {"n_step": 1}  # Then no row waits for later steps, and gamma may change.
BOXED = functools.partial(Counter, action_space=box(1))
LSTM = TINY | {"use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 4}
OFFLINE = {"model": TINY, "train_batch_size": 4, "n_step": 1}


def logs_of(env):
    given = env().observation_space, env().action_space
    return tfrl.Dataset(transitions(*given), *given)


# Each field is tried in the first of these that has it, but for those that only a recurrent model uses.
RUNS = {
    "DQN": (Counter, REPLAY | {"log_dir": "first"}),
    "TD3": (BOXED, REPLAY),
    "SAC": (BOXED, REPLAY),
    "FlashSAC": (BOXED, REPLAY),
    "PPO": (BOXED, {"model": LSTM, "num_envs": 1, "rollout_fragment_length": 4, "num_epochs": 1, "kl_coeff": 0.1}),
    "APPO": (Counter, {"model": TINY, "num_env_runners": 0, "num_envs": 1, "rollout_fragment_length": 4}),
    "VPG": (Counter, {"model": TINY, "num_episodes_per_train_batch": 1}),
    "LinUCB": (functools.partial(Counter, [1]), {"min_sample_timesteps_per_reporting": 4}),
    "IQL": (BOXED, OFFLINE | {"data": logs_of(BOXED)}),
    "TD3BC": (BOXED, OFFLINE | {"data": logs_of(BOXED)}),
    "CQL": (Counter, OFFLINE | {"data": logs_of(Counter)}),
}
IN_PPO = {f"model.{key}" for key in ("use_lstm", "lstm_cell_size", "max_seq_len", "vf_share_layers", "log_std_init")}


def fields_of(name):
    options = getattr(tfrl, name).get_default_config().options
    return {*options, *(f"model.{key}" for key in options["model"].keys)} - {"model", *OWN_ARGUMENTS}


def cases():
    fields = {name: fields_of(name) for name in RUNS}
    for field in sorted(set().union(*fields.values()) & BY_FIELD.keys() - DECISIONS[RAY].keys()):
        yield "PPO" if field in IN_PPO else next(name for name in RUNS if field in fields[name]), field


def test_every_field_of_every_algorithm_has_a_decision():
    assert set().union(*map(fields_of, registry.ALGORITHMS + registry.OFFLINE_ALGORITHMS)) == BY_FIELD.keys()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def saved(name):
        env, settings = RUNS[name]
        folder = tmp_path_factory.mktemp(name)
        settings = settings | ({"log_dir": str(folder / "logs")} if "log_dir" in settings else {})
        with getattr(tfrl, name)(env, seed=0, compile="eager", **settings) as algorithm:
            first = algorithm.policy.get_state()
            algorithm.learn(8 if "learning_starts" in settings else 1, progress=False).save(folder / "saved")
        return algorithm, first, folder / "saved"

    return saved


@pytest.mark.parametrize(("name", "field"), list(cases()))
def test_a_changed_field(saved, name, field, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (live, old, path), (outcome, value) = saved(name), BY_FIELD[field]
    group, _, key = field.rpartition(".")
    assert not same_setting((live.config.model if group else live.config)[key], value)
    data = {"data": live.data} if isinstance(live, tfrl.OfflineAlgorithm) else {}
    resume = functools.partial(
        tfrl.load, path, RUNS[name][0], **data, **{group or key: {key: value} if group else value}
    )
    if outcome is REFUSED:
        with pytest.raises(tfrl.TfrlError, match=key):
            resume()
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        resumed = resume()
    with resumed:
        assert any(key in str(each.message) for each in caught) == (outcome is WARNED)
        got = (resumed.config.model if group else resumed.config)[key]
        assert value.items() <= got.items() if isinstance(value, dict) else got == value
        assert_identical(resumed.policy.model.get_weights(), live.policy.model.get_weights())
        if hasattr(live, "replay") and field != "gamma":
            assert_identical(resumed.replay.rows(), live.replay.rows())
        # What the field sets in a new policy, it has set in this one. What it does not is as it was saved.
        new = type(live.policy)(live.policy.observation_space, live.policy.action_space, resumed.config).get_state()
        kept = live.policy.get_state()
        for variable, now in resumed.policy.get_state().items():
            is_set = not variable.startswith(("model/", "target/", "obs_", "return_", "reward_", "has_exp")) and differ(
                old.get(variable, []), new[variable]
            )
            assert_identical(now, new[variable] if is_set else kept[variable])
        if hasattr(live, "replay"):  # New rows must fit beside the old.
            assert len(resumed.learn(1, progress=False).replay) > len(live.replay)


FOREVER = functools.partial(Constant, end="truncated")
QUICK = REPLAY | {"compile": "eager", "seed": 0, "learning_starts": 100}


def saved_dqn(path, **settings):
    dqn = tfrl.DQN(FOREVER, **QUICK | settings).learn(8, progress=False)
    dqn.save(path)
    return dqn


def test_values_follow_a_new_gamma(tmp_path):
    settings = {"gamma": 0.9, "lr": 0.02, "target_network_update_freq": 50, "compile": "graph", "num_envs": 5}
    settings |= {"rollout_fragment_length": 10, "train_batch_size": 16, "training_intensity": 16.0}
    tfrl.DQN(FOREVER, **QUICK | settings | {"learning_starts": 3000}).learn(3000, progress=False).save(tmp_path)
    resumed = tfrl.load(tmp_path, FOREVER, gamma=0.5).learn(1000, progress=False)
    np.testing.assert_allclose(resumed.policy.scores([[1.0]]), 2, atol=0.1)


def test_gamma_is_refused_for_as_long_as_replay_may_hold_sums(tmp_path):
    saved_dqn(tmp_path, n_step=3)
    tfrl.load(tmp_path, FOREVER, n_step=1).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="up to 3 discounted.*gamma from 0.99 to 0.5"):
        tfrl.load(tmp_path, FOREVER, gamma=0.5)


def test_a_new_gamma_measures_the_rewards_scale_anew(tmp_path):
    saved_dqn(tmp_path, normalize_rewards=True)
    counts = [tfrl.load(tmp_path, FOREVER, **each).policy.get_state() for each in ({"lr": 1.0}, {"gamma": 0.5})]
    assert [each["return_moments/count"] for each in counts] == [8, 0]


def test_clipping_by_sign_is_not_clipping_at_one(tmp_path):
    saved_dqn(tmp_path, clip_rewards=True)
    with pytest.raises(tfrl.CheckpointError, match="clip_rewards from True to 1.0"):
        tfrl.load(tmp_path, FOREVER, clip_rewards=1.0)


def test_a_new_seed_draws_other_rows(tmp_path):
    live = saved_dqn(tmp_path)
    assert differ(tfrl.load(tmp_path, FOREVER, seed=1).replay.sample(50)["row_ids"], live.replay.sample(50)["row_ids"])


def test_an_exploration_that_records_otherwise_is_refused_at_once(tmp_path):
    re3 = {"type": "RE3", "embeds_dim": 4, "memory_size": 8}
    saved_dqn(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="obs_embeds.*exploration_config"):
        tfrl.load(tmp_path, FOREVER, exploration_config=re3)
    saved_dqn(tmp_path, exploration_config=re3)
    with pytest.raises(tfrl.CheckpointError, match="earlier encoder"):
        tfrl.load(tmp_path, FOREVER, exploration_config={"encoder_net_config": {"fcnet_activation": "elu"}})
    tfrl.load(tmp_path, FOREVER, exploration_config={"k_nn": 2}).train()


def test_a_new_re3_encoder_starts_with_an_empty_memory(tmp_path):
    re3 = {"type": "RE3", "embeds_dim": 4, "memory_size": 8}
    settings = {"num_envs": 1, "rollout_fragment_length": 4, "num_epochs": 1, "compile": "eager", "model": TINY}
    tfrl.PPO(Counter, exploration_config=re3, **settings).learn(4, progress=False).save(tmp_path)
    for change, count in (({"k_nn": 2}, 4), ({"encoder_net_config": {"fcnet_activation": "elu"}}, 0)):
        assert (
            tfrl.load(tmp_path, Counter, exploration_config=change).policy.get_state()["re3/memory/num_added"] == count
        )


def test_a_field_that_stored_rows_were_made_with_needs_a_word_on_replay(tmp_path):
    class ShapedConfig(tfrl.DQNConfig):
        bonus: float = 1.0
        other: float = 1.0

    def shape(policy, batch):
        return {"rewards": batch["rewards"] + policy.config.bonus}

    shaped = tfrl.DQNPolicy.with_updates("Shaped", get_default_config=ShapedConfig, postprocess_fn=shape)
    saved_dqn(tmp_path, policy_class=shaped)
    resume = functools.partial(tfrl.load, tmp_path, FOREVER, policy_class=shaped)
    with pytest.raises(tfrl.CheckpointError, match="changes bonus from 1.0 to 2.0, and the 8 rows.*keep_replay"):
        resume(bonus=2.0, other=2.0)
    assert len(resume(other=2.0).replay) == len(resume(bonus=2.0, keep_replay=True).replay) == 8
    assert resume(bonus=2.0, keep_replay=False).learn(4, progress=False).replay.rows()["rewards"].tolist() == [3] * 4


def test_without_its_replay_a_run_may_change_what_rows_depend_on(tmp_path):
    live = saved_dqn(tmp_path, n_step=3)
    resumed = tfrl.load(tmp_path, FOREVER, gamma=0.5, n_step=1, keep_replay=False)
    assert (len(resumed.replay), resumed.env_steps) == (0, 8)
    assert_identical(resumed.policy.model.get_weights(), live.policy.model.get_weights())
    assert resumed.learn(4, progress=False).replay.rows()["discounts"].tolist() == [0.5] * 4


def test_another_task_needs_a_word_on_replay_and_the_same_one_as_code_does_not(tmp_path):
    tfrl.DQN("CartPole-v1", **QUICK).learn(8, progress=False).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="changes env from"):
        tfrl.load(tmp_path, "tfrl/CartPoleNoVelocity-v1")
    assert len(tfrl.load(tmp_path, lambda: gymnasium.make("CartPole-v1")).replay) == 8


def test_another_class_is_another_task(tmp_path):
    class Harder(Counter): ...

    tfrl.DQN(Counter, **QUICK).learn(8, progress=False).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="changes env from 'Counter' to 'Harder', and the 8 rows"):
        tfrl.load(tmp_path, Harder)
    assert [len(tfrl.load(tmp_path, Harder, keep_replay=keep).replay) for keep in (True, False)] == [8, 0]
    assert len(tfrl.load(tmp_path, Counter).replay) == 8


@pytest.mark.parametrize("env_config", [{}, {"lengths": [2]}])
def test_the_same_class_with_other_settings_is_another_task(env_config, tmp_path):
    tfrl.DQN(Counter, env_config={"lengths": [3]}, **QUICK).learn(8, progress=False).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="changes env_config from"):
        tfrl.load(tmp_path, Counter, env_config=env_config)
    assert len(tfrl.load(tmp_path, Counter, lr=0.1).replay) == 8

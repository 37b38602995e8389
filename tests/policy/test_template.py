"""`build_tf_policy`: every hook, their order, mixins, and the methods of the class that it makes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import TINY, Counter, assert_identical, box, differ, samples, transitions

import tfrl

OBS, ACTIONS = box(4), spaces.Discrete(2)
BATCH = transitions(OBS, ACTIONS, 10)


def dense(policy, obs_space, action_space, config):
    return keras.Sequential([keras.layers.Dense(2)])


def reinforce(policy, model, dist_class, batch):
    return -tf.reduce_mean(dist_class.from_logits(model(batch["obs"])).logp(batch["actions"]) * batch["rewards"])


Plain = tfrl.build_tf_policy("Plain", make_model=dense, loss_fn=reinforce)


def make(compile="eager", config=None, **hooks):
    return Plain.with_updates(**hooks)(OBS, ACTIONS, {"compile": compile, "seed": 0} | (config or {}))


def test_a_policy_from_two_functions_trains_and_is_restored(tmp_path):
    policy = Plain(OBS, ACTIONS, {"lr": 1e-3})
    before = policy.model.get_weights()
    assert [each.numpy().size for each in policy.model.trainable_variables] == [8, 2]
    assert policy.learn_on_batch(tfrl.SampleBatch(**BATCH))["learner_stats"]["num_updates"] == 1
    for old, new in zip(before, policy.model.get_weights(), strict=True):
        np.testing.assert_allclose(abs(new - old), 1e-3, rtol=0.02)  # Adam's first step is its rate.
    policy.save(tmp_path / "policy")
    assert_identical(tfrl.load_policy(tmp_path / "policy", policy_class=Plain).get_state(), policy.get_state())


def test_hooks_run_once_and_in_order():
    calls = []

    def hook(name, result=lambda: None):
        def record(policy, *arguments):
            calls.append((name, hasattr(policy, "model"), hasattr(policy, "exploration")))
            assert arguments[-1].lr == arguments[-1]["lr"] == arguments[-1].get("lr") == 0.5
            assert arguments[:-1] == (() if name == "optimizer_fn" else (OBS, ACTIONS))
            return result()

        return record

    def mixin(name):
        def setup(self):
            calls.append((name, hasattr(self, "model"), hasattr(self, "exploration")))

        return type(name, (), {"setup": setup, "__init__": lambda *_: calls.append("__init__")})

    policy = make(
        config={"lr": 0.5},
        **{name: hook(name) for name in ("validate_spaces", "before_init", "before_loss_init", "after_init")},
        make_model=hook("make_model", lambda: keras.Sequential([keras.layers.Dense(2)])),
        optimizer_fn=hook("optimizer_fn", keras.optimizers.SGD),
        **dict.fromkeys(("loss_fn", "stats_fn", "postprocess_fn"), lambda *_: calls.append("too early")),
        mixins=[mixin("First"), mixin("Second")],
    )
    assert calls == [
        *[(name, False, False) for name in ("validate_spaces", "before_init", "make_model")],
        *[(name, True, True) for name in ("First", "Second", "before_loss_init", "optimizer_fn", "after_init")],
    ]
    assert [cls.__name__ for cls in type(policy).__mro__[1:4]] == ["First", "Second", "Policy"]


def test_construction_moves_no_state():
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    dropout_seed = layers[1].variables[0].numpy()
    policy = make(make_model=lambda *_: keras.Sequential(layers), config={"normalize_observations": True})
    assert_identical(layers[1].variables[0].numpy(), dropout_seed)
    assert layers[0].moving_variance.numpy().tolist() == [1] * 4
    assert (int(policy.optimizers["loss"].iterations), int(policy.timestep)) == (0, 0)


def test_a_variant_leaves_its_original_alone():
    Variant = Plain.with_updates(
        name="Variant", stats_fn=lambda policy, batch: {"sum": tf.reduce_sum(batch["rewards"])}
    )
    config = {"compile": "eager"}
    assert (Variant.__name__, Plain.__name__) == ("Variant", "Plain")
    stats = Variant(OBS, ACTIONS, config).learn_on_batch(BATCH)["learner_stats"]
    assert stats["sum"] == pytest.approx(BATCH["rewards"].sum(), abs=1e-5)
    assert "sum" not in Plain(OBS, ACTIONS, config).learn_on_batch(BATCH)["learner_stats"]


def test_a_variant_of_a_subclass_keeps_its_methods():
    class Subclass(Plain):
        def update(self, batch):
            return super().update(batch) | {"mine": 1.0}

    policy = Subclass.with_updates(name="Variant")(OBS, ACTIONS, {"compile": "eager"})
    assert policy.learn_on_batch(BATCH)["learner_stats"]["mine"] == 1


@pytest.mark.parametrize("name", ["VPG", "PPO", "DQN", "DDPG", "TD3", "SAC"])
def test_every_built_in_policy_comes_from_the_template(name):
    algorithm, space = getattr(tfrl, name), ACTIONS if name in ("VPG", "PPO", "DQN") else box(1)
    variant = algorithm.policy_class.with_updates(after_init=lambda policy, *_: setattr(policy, "marked", True))
    assert algorithm(Counter(action_space=space), policy_class=variant, model=TINY).policy.marked


@pytest.mark.parametrize("compile", ["eager", "auto"])
def test_twin_critics_and_a_delayed_objective(compile):
    def add_critics(policy, *_):
        policy.critics = [keras.Sequential([keras.Input([4]), keras.layers.Dense(1)]) for _ in range(2)]

    def critic_loss(policy, model, dist_class, batch):
        errors = [critic(batch["obs"])[:, 0] - batch["rewards"] for critic in policy.critics]
        return tfrl.Loss(tf.reduce_mean(tf.square(errors)), {"worst": tf.reduce_max(errors)}, errors[0])

    def objectives(policy, config):
        variables = [each for critic in policy.critics for each in critic.trainable_variables]
        return {
            "critic": tfrl.Objective(keras.optimizers.SGD(0.1), variables),
            "actor": tfrl.Objective(keras.optimizers.SGD(0.1), policy.model.trainable_variables, period=3),
        }

    losses = {"critic": critic_loss, "actor": reinforce}
    policy = make(compile, before_loss_init=add_critics, loss_fn=losses, optimizer_fn=objectives)
    start, critics = policy.get_state(), [critic.get_weights() for critic in policy.critics]
    errors = policy.critics[0](BATCH["obs"])[:, 0] - BATCH["rewards"]
    np.testing.assert_allclose(policy.compute_td_error(BATCH), errors, atol=1e-5)
    results = [policy.learn_on_batch(BATCH) for _ in range(6)]
    np.testing.assert_allclose(results[0]["td_error"], errors, atol=1e-5)
    assert ["actor_loss" in result["learner_stats"] for result in results].count(True) == 2
    assert results[-1]["learner_stats"]["critic_loss"] < results[0]["learner_stats"]["critic_loss"]
    assert all(differ(critic.get_weights(), old) for critic, old in zip(policy.critics, critics, strict=True))
    policy.set_state(start)
    assert_identical([critic.get_weights() for critic in policy.critics], critics)


def test_losses_run_in_order_and_see_earlier_steps():
    def pull_to(value):
        return lambda policy, model, *_: tf.reduce_sum(tf.square(model.layers[0].bias - value)) / 2

    policy = make(
        "graph",
        loss_fn={"z": pull_to(4.0), "a": pull_to(0.0)},
        optimizer_fn=lambda policy, config: {
            name: tfrl.Objective(keras.optimizers.SGD(0.5), policy.model.trainable_variables) for name in "az"
        },
    )
    policy.learn_on_batch(BATCH)
    assert policy.model.layers[0].bias.numpy().tolist() == [1, 1]


class CountRewards:
    def setup(self):
        self.total = self.add_variable("total", 0.0, "shared")

    def update(self, batch):
        self.total.assign_add(tf.reduce_sum(batch["rewards"]))
        return {"rows": tf.shape(batch["rewards"])[0]}


@pytest.mark.parametrize("compile", ["eager", "graph", "auto", "xla"])
def test_a_gradient_free_mixin_sees_every_row_once_an_epoch(compile):
    policy = make(compile, loss_fn=None, mixins=[CountRewards])
    batch = BATCH | {"rewards": 4.0 ** np.arange(10)}
    stats = policy.learn_on_batch(batch, num_epochs=3, minibatch_size=4)["learner_stats"]
    assert (float(policy.total), stats["num_updates"]) == (3 * batch["rewards"].sum(), 9)
    assert stats["rows"] == pytest.approx(10 / 3)


def test_rows_are_shuffled_anew_each_epoch_and_stay_whole():
    seen = []

    class Spy:
        def update(self, batch):
            seen.extend(batch["rewards"].numpy())
            assert_identical(batch["obs"][:, 0].numpy(), batch["rewards"].numpy())
            assert not {"infos", "loss_mask"} & set(batch)
            return {}

    obs = samples(OBS, 30)
    batch = {"obs": obs, "rewards": obs[:, 0], "infos": [{}] * 30, "loss_mask": np.arange(30) < 20}
    make(loss_fn=None, mixins=[Spy]).learn_on_batch(batch, num_epochs=2, minibatch_size=5)
    assert sorted(seen[:20]) == sorted(seen[20:]) == sorted(obs[:20, 0])
    assert obs[:20, 0].tolist() != seen[:20] != seen[20:]


@pytest.mark.medium
@pytest.mark.parametrize("count", [64, 67, 72])
def test_any_two_rows_meet_in_a_minibatch_by_chance_alone(count):
    class Meetings:
        def setup(self):
            self.met = self.add_variable("met", np.zeros((count, count), np.float32), "learner")

        def update(self, batch):
            present = tf.reduce_sum(tf.one_hot(batch["index"], count), 0)
            self.met.assign_add(present[:, None] * present)
            return {}

    policy = make("auto", loss_fn=None, mixins=[Meetings])
    policy.learn_on_batch({"index": np.arange(count)}, num_epochs=2000, minibatch_size=8)
    shares = policy.met.numpy() / 2000
    assert (shares.diagonal() == 1).all()
    np.testing.assert_allclose(shares[~np.eye(count, dtype=bool)], 7 / (count - 1), atol=0.045)


@pytest.mark.medium
@pytest.mark.parametrize("compile", ["graph", "auto", "xla"])
def test_hooks_may_use_python_control_flow_on_tensors(compile):
    def loss(policy, model, dist_class, batch):
        value = reinforce(policy, model, dist_class, batch)
        if tf.reduce_mean(batch["rewards"]) > 0:  # noqa: SIM108
            sign = 1.0
        else:
            sign = -1.0
        return tfrl.Loss(value, {"sign": sign})

    def postprocess(policy, batch):
        total = 0.0
        for rewards in batch["rewards"]:
            total += tf.reduce_sum(rewards)
        batch["total"] = total * tf.ones_like(batch["rewards"])
        return batch

    policy = make(compile, loss_fn=loss, postprocess_fn=postprocess)
    for sign in (1, -1):
        batch = BATCH | {"rewards": np.full(10, sign)}
        assert policy.learn_on_batch(batch, num_epochs=2, minibatch_size=5)["learner_stats"]["sign"] == sign
        assert policy.postprocess_trajectory(batch)["total"].tolist() == [10 * sign] * 10


def sign_of_mean(values):
    if tf.reduce_mean(values) > 0:
        return tf.ones_like(values[:, 0])
    return -tf.ones_like(values[:, 0])


@pytest.mark.medium
def test_acting_hooks_and_models_may_use_python_control_flow_too():
    class Branching(tfrl.RLModule):
        def __init__(self):
            super().__init__()
            self.scale = self.add_weight(shape=(2,), initializer=keras.initializers.Constant([0, 50]))

        def forward_train(self, batch):
            return {"action_dist_inputs": sign_of_mean(batch["obs"])[:, None] * self.scale}

    def loss(policy, model, dist_class, batch):
        logits = model.forward_train(batch)["action_dist_inputs"]
        return tfrl.Loss(tf.reduce_sum(logits), td_error=logits[:, 1])

    policy_class = Plain.with_updates(
        make_model=lambda *_: Branching(),
        extra_action_out_fn=lambda policy, batch, model_out: {"sign": sign_of_mean(batch["obs"])},
        loss_fn=loss,
    )
    vpg = tfrl.VPG(Counter(), policy_class=policy_class, compile="graph")
    batch = vpg.env_runner_group.sample(num_episodes=1)
    assert (batch["actions"].tolist(), batch["sign"].tolist()) == ([0, 1, 1], [-1, 1, 1])
    assert vpg.policy.compute_single_action([-1.0])[2]["sign"] == -1
    assert vpg.policy.compute_td_error(batch).tolist() == [50] * 3


def test_learning_is_traced_once_and_follows_registered_variables():
    traces = []

    def loss(policy, model, dist_class, batch):
        traces.append(tf.executing_eagerly())
        return tfrl.Loss(reinforce(policy, model, dist_class, batch), {"weight": policy.weight})

    def add_weight(policy, *_):
        policy.weight = policy.add_variable("weight", 1.0, "learner")

    policy = make("auto", loss_fn=loss, before_loss_init=add_weight)
    policy.learn_on_batch(BATCH)
    first = list(traces)
    policy.weight.assign(2.0)
    for count in (10, 7, 23):
        assert policy.learn_on_batch(transitions(OBS, ACTIONS, count))["learner_stats"]["weight"] == 2
    assert traces == first
    assert not any(traces)


def test_scopes_decide_what_is_synced_and_everything_is_state():
    def add(policy, *_):
        policy.mine = {scope: policy.add_variable(scope, 0.0, scope) for scope in ("shared", "runner", "learner")}

    source, copy = make(before_init=add), make(before_init=add, config={"seed": 1})
    for variable in source.mine.values():
        variable.assign(1.0)
    copy.set_weights(source.get_weights())
    assert {scope: float(each) for scope, each in copy.mine.items()} == {"shared": 1, "runner": 0, "learner": 0}
    assert_identical(copy.model.get_weights(), source.model.get_weights())
    copy.set_state(source.get_state())
    assert [float(each) for each in copy.mine.values()] == [1, 1, 1]
    assert_identical(copy.compute_actions(BATCH["obs"]), source.compute_actions(BATCH["obs"]))
    with pytest.raises(tfrl.ConfigError, match="shared"):
        source.add_variable("other", 0.0, "shard")
    with pytest.raises(tfrl.ConfigError, match="already"):
        source.add_variable("runner", 0.0, "runner")
    with pytest.raises(tfrl.TfrlError, match="do not fit"):
        make().set_weights(source.get_weights())


def test_computing_then_applying_gradients_is_one_update():
    whole, halves = (make(config={"grad_clip": 0.01}) for _ in range(2))
    before = halves.get_weights()
    gradients, _ = halves.compute_gradients(BATCH)
    assert_identical(halves.get_weights(), before)
    halves.apply_gradients(gradients)
    whole.learn_on_batch(BATCH)
    assert differ(whole.get_weights(), before)
    assert_identical(halves.get_weights(), whole.get_weights())
    with pytest.raises(tfrl.NonFiniteError):
        halves.apply_gradients([each * np.nan for each in gradients])
    with pytest.raises(tfrl.DataError, match="shape"):
        halves.apply_gradients(gradients[:1])
    assert_identical(halves.get_weights(), whole.get_weights())


@pytest.mark.parametrize("limit", [None, 0.01, 100.0])
def test_grad_clip_bounds_the_global_norm(limit):
    policy = make(config={"grad_clip": limit}, optimizer_fn=lambda *_: keras.optimizers.SGD(1.0))
    before, norm = policy.model.get_weights(), float(tf.linalg.global_norm(policy.compute_gradients(BATCH)[0]))
    policy.learn_on_batch(BATCH)
    moved = tf.linalg.global_norm([new - old for new, old in zip(policy.model.get_weights(), before, strict=True)])
    assert float(moved) == pytest.approx(min(norm, limit or np.inf), rel=1e-3)


def divide_by_reward(policy, model, dist_class, batch):
    return tf.reduce_mean(model(batch["obs"])[:, 0] / batch["rewards"])


@pytest.mark.medium
@pytest.mark.parametrize("compile", ["eager", "graph", "xla"])
def test_a_non_finite_gradient_never_reaches_the_weights(compile):
    policy = make(compile, loss_fn=divide_by_reward)

    def learned():
        return [each.numpy() for each in (*policy.model.weights, *policy.optimizers["loss"].variables)]

    before = learned()
    with pytest.raises(tfrl.NonFiniteError, match="gradient"):
        policy.learn_on_batch(BATCH | {"rewards": np.zeros(10)}, minibatch_size=5)
    assert_identical(learned(), before)
    with pytest.warns(RuntimeWarning, match="non-finite"):
        policy.learn_on_batch(BATCH | {"rewards": np.arange(10.0)}, minibatch_size=5)
    assert differ(learned(), before)
    assert all(np.isfinite(each).all() for each in policy.get_state().values())


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_weights_never_replace_a_checkpoint(tmp_path, value):
    policy = make()
    policy.save(tmp_path)
    good = policy.get_state()
    policy.model.layers[0].bias.assign([value, 0])
    with pytest.raises(tfrl.NonFiniteError):
        policy.save(tmp_path)
    assert_identical(tfrl.load_policy(tmp_path, policy_class=Plain).get_state(), good)


def test_acting_hooks_choose_the_distribution_and_add_columns():
    def always_second(policy, model, batch):
        return policy.distribution(0 * model(batch["obs"]) + [0.0, 50.0])

    def extra(policy, batch, model_out):
        return {"first_logit": model_out[:, 0], "pair": {"obs": batch["obs"]}}

    policy = make("graph", action_distribution_fn=always_second, extra_action_out_fn=extra)
    actions, state, columns = policy.compute_actions(BATCH["obs"])
    assert (actions.tolist(), state) == ([1] * 10, [])
    np.testing.assert_allclose(columns["first_logit"], policy.model(BATCH["obs"])[:, 0], atol=1e-6)
    sampled = tfrl.VPG(Counter(), policy_class=type(policy)).env_runner_group.sample(num_episodes=2)
    assert sampled["first_logit"].shape == (6,)
    assert_identical(sampled["pair"]["obs"], sampled["obs"])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {"rollout_fragment_length": 4, "num_epochs": 1}),
        ("VPG", {"num_episodes_per_train_batch": 2}),
        ("DQN", {"learning_starts": 0, "min_sample_timesteps_per_reporting": 8}),
    ],
)
def test_a_column_from_postprocessing_reaches_the_loss(name, settings):
    def add_bonus(policy, batch):
        return tfrl.SampleBatch(batch, bonus=2 * batch["rewards"])

    def loss(policy, model, dist_class, batch):
        return tfrl.Loss(reinforce(policy, model, dist_class, batch), {"bonus": tf.reduce_mean(batch["bonus"])})

    policy_class = Plain.with_updates(postprocess_fn=add_bonus, loss_fn=loss)
    algorithm = getattr(tfrl, name)(Counter(rewards=[3]), policy_class=policy_class, compile="graph", **settings)
    assert algorithm.train()["learners"]["bonus"] == 6


def test_postprocessing_sees_an_encoded_fragment_and_keeps_only_new_columns_and_rewards():
    def postprocess(policy, batch):
        assert batch["obs"].shape == (3, 2, 1)
        assert batch["loss_mask"].shape == (3, 2)
        assert set(batch["actions"].numpy().flat) <= {0, 1}
        changes = {name: batch[name] + 10 for name in ("obs", "actions", "rewards", "action_logp")}
        return tfrl.SampleBatch(batch, **changes, more=batch["rewards"])

    policy_class = Plain.with_updates(postprocess_fn=postprocess)
    space = spaces.Discrete(2, start=5)
    vpg = tfrl.VPG(lambda: Counter(action_space=space), policy_class=policy_class, num_envs=2, compile="eager")
    batch = vpg.env_runner_group.sample(num_episodes=2)
    assert (batch["rewards"].tolist(), batch["more"].tolist()) == ([11] * 6, [1] * 6)
    assert batch["obs"][:, 0].tolist() == [0, 1, 2] * 2
    assert set(batch["actions"]) <= {5, 6}
    assert vpg.metrics.peek(("env_runners", "episode_return_mean")) == 3


def test_the_loss_gets_a_distribution_that_is_bound_to_the_mask():
    def loss(policy, model, dist_class, batch):
        assert set(batch["obs"]) == {"x"}
        logits = model(batch["obs"])
        dists = {"bound": dist_class.from_logits(logits), "free": policy.distribution(logits, None)}
        entropies = {name: tf.reduce_mean(dist.entropy()) for name, dist in dists.items()}
        return tfrl.Loss(tf.reduce_mean(logits), entropies)

    space = spaces.Dict(x=OBS, action_mask=spaces.MultiBinary(3))
    policy = tfrl.build_tf_policy("Masked", loss_fn=loss)(space, spaces.Discrete(3), {"compile": "eager"})
    stats = policy.learn_on_batch({"obs": {"x": np.zeros((1, 4)), "action_mask": [[1, 0, 1]]}})["learner_stats"]
    assert (stats["bound"], stats["free"]) == pytest.approx(np.log([2, 3]))


@pytest.mark.parametrize(("kl", "factor"), [(0.1, 2), (0.01, 1), (0.001, 0.5)])
def test_the_kl_coefficient_adapts(kl, factor):
    policy = make(
        config={"kl_coeff": 0.2, "kl_target": 0.01},
        loss_fn=lambda *arguments: tfrl.Loss(reinforce(*arguments), {"kl": kl}),
        mixins=[tfrl.AdaptiveKL],
    )
    policy.learn_on_batch(BATCH, num_epochs=2)
    assert float(policy.kl_coeff) == pytest.approx(0.2 * factor)


def test_a_target_network_starts_equal_and_trails():
    policy = make(config={"tau": 0.25, "lr": 0.1}, mixins=[tfrl.TargetNetwork])
    before = policy.model.get_weights()
    assert_identical(policy.target_model.get_weights(), before)
    policy.learn_on_batch(BATCH)
    for target, old, new in zip(policy.target_model.get_weights(), before, policy.model.get_weights(), strict=True):
        np.testing.assert_allclose(target, 0.75 * old + 0.25 * new, atol=1e-6)


def test_a_declared_schedule_follows_the_steps_sampled():
    policy_class = Plain.with_updates(
        get_default_config=lambda: {"bonus": tfrl.option(0.0, "A coefficient.", kind=tfrl.Schedule)},
        stats_fn=lambda policy, batch: {"bonus": policy.scheduled["bonus"]},
        mixins=[tfrl.ScheduledValues],
    )
    vpg = tfrl.VPG(Counter(), policy_class=policy_class, bonus=[[0, 1], [60, 0]], compile="graph")
    assert [vpg.train()["learners"]["bonus"] for _ in range(3)] == pytest.approx([0.5, 0, 0])


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"loss_fn": lambda policy, model, dist_class, batch: tf.reduce_sum(batch["rewards"])}, "reaches none"),
        ({"loss_fn": lambda policy, model, dist_class, batch: model(batch["obs"])}, "scalar"),
        ({"loss_fn": lambda *_: None}, "scalar"),
        ({"loss_fn": lambda policy, model, dist_class, batch: batch["returns"]}, "returns"),
        ({"loss_fn": None}, "loss_fn"),
        ({"loss_fn": {"a": reinforce}}, "optimizer_fn"),
        ({"loss_fn": {"a": reinforce}, "optimizer_fn": lambda *_: {"b": keras.optimizers.SGD()}}, "optimizer_fn"),
        ({"loss_fun": reinforce}, "loss_fn"),
        ({"optimizer_fn": lambda *_: "adam"}, "optimizer"),
        ({"make_model": lambda *_: None}, "make_model"),
        ({"make_model": lambda *_: keras.Sequential([keras.layers.Dense(5)])}, "needs 2"),
        ({"stats_fn": lambda policy, batch: {"all": batch["rewards"]}}, "'all'.*scalar"),
        ({"stats_fn": lambda *_: None}, "stats_fn"),
        ({"postprocess_fn": lambda *_: None}, "postprocess_fn"),
        ({"postprocess_fn": lambda policy, batch: {**batch, "few": tf.zeros([3, 3])}}, "few"),
        ({"extra_action_out_fn": lambda *_: None}, "extra_action_out_fn"),
        ({"action_distribution_fn": lambda policy, model, batch: model(batch["obs"])}, "action_distribution_fn"),
        ({"mixins": tfrl.TargetNetwork}, "mixins"),
    ],
)
def test_a_faulty_hook_is_named(hooks, message):
    with pytest.raises(tfrl.TfrlError, match=message):
        policy = make("graph", **hooks)
        policy.compute_actions(BATCH["obs"])
        policy.learn_on_batch(policy.postprocess_trajectory(BATCH))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"obs": np.zeros((10, 5))}, {}, "obs.*shape"),
        ({"rewards": np.zeros(9)}, {}, "rewards has 9"),
        ({"rewards": np.zeros((10, 1))}, {}, "rewards.*shape"),
        ({"rewards": np.full(10, np.nan)}, {}, "rewards.*NaN"),
        ({"actions": np.full(10, 2)}, {}, "actions.*outside"),
        ({"actions": np.full(10, 0.5)}, {}, "actions"),
        ({name: column[:0] for name, column in BATCH.items()}, {}, "empty"),
        ({}, {"minibatch_size": 0}, "minibatch_size"),
        ({}, {"num_epochs": 0}, "num_epochs"),
    ],
)
def test_a_bad_batch_is_named(change, settings, message):
    with pytest.raises(tfrl.TfrlError, match=message):
        make("graph").learn_on_batch(BATCH | change, **settings)

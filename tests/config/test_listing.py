"""`help()` lists the settings of an algorithm and of its config."""

import dataclasses
import pydoc

import pytest
from ray import cloudpickle

import tfrl
from tfrl.registry import ALGORITHMS, OFFLINE_ALGORITHMS


def shown(subject):
    """What `help` prints, on one line."""
    return " ".join(pydoc.render_doc(subject, renderer=pydoc.plaintext).replace(" | ", " ").split())


@pytest.mark.parametrize("name", [*ALGORITHMS, *OFFLINE_ALGORITHMS])
def test_help_gives_each_setting_its_default_and_description(name):
    config = getattr(tfrl, name).get_default_config()
    for subject in (getattr(tfrl, name), type(config)):
        text = " ".join(subject.__doc__.split())
        for field, option in config.options.items():
            if option.keys is not None:
                for key, each in option.keys.items():
                    assert f" {field}.{key} = {config[field][key]!r} {each.help}" in text
            elif field != "policy_class":
                assert f" {field} = {config[field]!r} {option.help}" in text
        assert not [field for field in config.unused if f" {field} = " in text]


def test_help_begins_with_the_docstring_and_then_the_algorithms_own_settings():
    text = shown(tfrl.PPO)
    order = ["Proximal policy optimisation", "clip_param = 0.2", "policy_class = PPOPolicy", "gamma = 0.99", "Methods"]
    assert sorted(order, key=text.index) == order


def test_a_users_classes_list_their_own_settings():
    @dataclasses.dataclass
    class MyConfig(tfrl.PPOConfig):
        """My settings."""

        bonus: tfrl.Schedule = tfrl.option(0.1, "Weight of my bonus.")
        gamma: float = 0.5

    class Mine(tfrl.PPO):
        config_class = MyConfig
        policy_class = tfrl.PPOPolicy.with_updates("MyPolicy", get_default_config=lambda: {"depth": 3})

    for subject in (MyConfig, Mine):
        assert "bonus = 0.1 Weight of my bonus. A number or a schedule." in shown(subject)
        assert "gamma = 0.5 Discount per step." in shown(subject)
    assert MyConfig.__doc__.startswith("My settings.\n") and "depth = 3" in Mine.__doc__
    assert "bonus = " not in tfrl.PPO.__doc__
    assert cloudpickle.loads(cloudpickle.dumps(Mine)).__doc__ == Mine.__doc__


def test_the_settings_are_read_late_and_a_class_without_any_keeps_its_docstring(monkeypatch):
    class Late(tfrl.PPO):
        """Mine."""

        @classmethod
        def get_default_config(cls):
            return tfrl.PPOConfig(**later)

    later = {"lr": 0.125}
    assert "lr = 0.125" in Late.__doc__
    monkeypatch.setitem(later, "lr", -1)
    assert Late.__doc__ == "Mine."

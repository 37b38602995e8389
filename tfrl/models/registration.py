"""Lets `keras.models.load_model` find the built-in models. `import tfrl` runs this, so it imports nothing heavy."""

import functools
import importlib
import sys


def register() -> None:
    """Registers a placeholder for each built-in model, which imports the real class on first use.

    Keras does not import the module that a file names. This does nothing unless Keras is already loaded.
    """
    saving, models = getattr(sys.modules.get("keras"), "saving", None), importlib.import_module("tfrl.models")
    if saving is None:
        return

    def from_config(name: str, config: dict[str, object]) -> object:
        return getattr(models, name).from_config(config)

    for name in (name for name in models.__all__ if name[0].isupper()):
        stand_in = type(name, (), {"from_config": staticmethod(functools.partial(from_config, name))})
        saving.get_custom_objects().setdefault(f"tfrl>{name}", stand_in)

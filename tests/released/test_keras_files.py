"""`.keras` files of the built-in models, as release 0.2.0 saved them. Never regenerate them."""

from pathlib import Path

import keras
import numpy as np
import pytest

from tfrl.models import QNetwork  # noqa: F401  Importing it registers the classes.

FOLDER = Path(__file__).parents[1] / "checkpoints" / "keras"


@pytest.mark.parametrize("name", ["dqn-lstm", "td3-lstm"])
def test_every_weight_comes_back_also_after_another_save(name, tmp_path):
    keras.saving.load_model(FOLDER / f"{name}.keras").save(tmp_path / "again.keras")
    for file in (FOLDER / f"{name}.keras", tmp_path / "again.keras"):
        weights = keras.saving.load_model(file).get_weights()
        assert [np.unique(each).tolist() for each in weights] == [[index + 1] for index in range(len(weights))]

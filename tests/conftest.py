import gc
import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Each worker has one core, and a pool's idle threads would spin on the other's.
for name in ("TF_NUM_INTRAOP_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# The same examples on every run, and no limit that depends on how busy the machine is.
settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["gpu", "virtual"], help="Run tests/test_on_a_gpu.py, on a GPU or a stand-in.")


def pytest_configure(config):
    """Devices are fixed when TensorFlow starts."""
    if (kind := config.getoption("--device")) is None:
        return
    import tensorflow as tf

    if kind == "virtual":
        tf.config.set_visible_devices([], "GPU")
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    elif not tf.config.get_visible_devices("GPU"):
        raise pytest.UsageError(
            "TensorFlow sees no GPU, so nothing was tested. It needs an NVIDIA driver and CUDA's libraries: "
            "see 'Checking a GPU' in docs/devices.md."
        )


@pytest.fixture(params=["gcs", "s3"])
def store(request, monkeypatch):
    """A mock of each object store."""
    from object_store import ObjectStore

    return ObjectStore(request.param).install(monkeypatch)


@pytest.fixture(params=["local", "ram", "gcs", "s3"])
def root(request, tmp_path, monkeypatch):
    """A folder that does not exist yet, on each kind of file system."""
    from object_store import ObjectStore

    from tfrl.storage.paths import locate

    if request.param in ("local", "ram"):
        return tmp_path / "root" if request.param == "local" else locate(f"ram://{uuid.uuid4().hex}/root")
    return ObjectStore(request.param).install(monkeypatch).root / "root"


def pytest_collection_finish():
    """Otherwise each full collection walks all that TensorFlow and the tests have imported."""
    gc.freeze()
    gc.set_threshold(10_000)  # Tracing makes millions of objects, and by default collecting takes a tenth of the time.

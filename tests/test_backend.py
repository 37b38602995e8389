"""How the command line loads TensorFlow."""

import os

import pytest

from tfrl import backend

NOISE = [
    "WARNING: All log messages before absl::InitializeLog() is called are written to STDERR",
    "I0000 00:00:17.371547    9406 port.cc:153] oneDNN custom operations are on.",
    "E0000 00:00:17.790791    9406 cuda_dnn.cc:8579] Unable to register cuDNN factory: Attempting to register",
    "2026-01-05 18:49:08.504516: E cuda_platform.cc:51] failed call to cuInit: UNKNOWN ERROR (303)",
    "E0000 00:00:17.459594    9406 cuda_platform.cc:57] failed call to cuInit: UNKNOWN ERROR (303)",
    "=== Source Location Trace: === ",
    "external/xla/xla/stream_executor/cuda/cuda_status.cc:50",
    "",
]
ERRORS = [
    "E0000 00:00:17.459594 9406 cuda_platform.cc:57] failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    "2026-01-05 18:49:08.504516: E cuda_platform.cc:51] failed call to cuInit: CUDA_ERROR_UNKNOWN",
    "F0000 00:00:17.459594    9406 cpu_feature_guard.cc:40] This machine has no AVX instructions",
]


def test_start_up_noise_is_hidden_and_real_errors_are_not(capfd):
    with backend._showing_only_errors():
        os.write(2, "\n".join(NOISE + ERRORS + NOISE).encode())
    assert capfd.readouterr().err.splitlines() == ERRORS


def test_standard_error_is_back_after_an_import_that_fails(capfd):
    with pytest.raises(ImportError), backend._showing_only_errors():
        raise ImportError
    os.write(2, b"traceback")
    assert capfd.readouterr().err == "traceback"

"""Keeps TensorFlow's start-up chatter off standard error, and lets everything else through.

Some of it is written by native code before any setting is read, so it can only be filtered. The filter is this
file, run as a process of its own: what a crash writes last still comes out.
"""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator

# Those that ask a process to end and can be caught: from a terminal, a user, a scheduler or a limit.
_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGBREAK")
ENDING_SIGNALS = [getattr(signal, name) for name in _ENDING if hasattr(signal, name)]

_NOISE = re.compile(
    rb"[IW]\d{4} [\d:.]+ +\d+ \S+:\d+\] "
    rb"|WARNING: All log messages before absl::InitializeLog"
    rb"|INFO: Created TensorFlow Lite XNNPACK"
    rb"|A\.L\.E: Arcade Learning Environment|\[Powered by Stella\]"
    rb"|E\d{4} .*oneDNN supports \w+ only on platforms"
    # TensorFlow 2.19 links its CUDA libraries twice. It also starts some lines with a date.
    rb"|(E\d{4}|[\d :.-]+ E) .*Unable to register cu\w+ factory"
    # No NVIDIA driver, or no device. Any other failure of CUDA is worth seeing.
    rb"|(E\d{4}|[\d :.-]+ E) .*failed call to cuInit.*(\(303\)|CUDA_ERROR_NO_DEVICE)"
)
_CONTINUATION = re.compile(rb"=== Source Location Trace|\S+\.(cc|h):\d+\s*$|To enable the following instr|\s*$")


def without_noise(lines: Iterable[bytes]) -> Iterator[bytes]:
    is_noise = False
    for line in lines:
        is_noise = bool(_NOISE.match(line) or (is_noise and _CONTINUATION.match(line)))
        if not is_noise:
            yield line


@contextlib.contextmanager
def tensorflow() -> Iterator[None]:
    """For the part of a command that uses TensorFlow. `TF_CPP_MIN_LOG_LEVEL=0` shows everything."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    # With TensorFlow loaded already, the process belongs to another program.
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2") == "0" or not sys.stderr:
        yield
        return
    for name in ("tensorflow", "absl", "tf2onnx"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # Its errors end in one of ours.
    sys.stderr.flush()
    original, python_stream, encoding = os.dup(2), sys.stderr, sys.stderr.encoding
    process = subprocess.Popen([sys.executable, "-I", "-S", __file__], stdin=subprocess.PIPE, stdout=original)
    assert process.stdin is not None
    if python_stream is sys.__stderr__:
        # Python's own output goes straight on, so that a progress bar still finds its terminal. The stream is
        # never closed, because log handlers keep it.
        sys.stderr = open(original, "w", 1, encoding, "backslashreplace", closefd=False)  # noqa: SIM115
    os.dup2(process.stdin.fileno(), 2)
    process.stdin.close()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # The terminal may be gone.
            sys.stderr.flush()
        os.dup2(original, 2)
        sys.stderr = python_stream
        # It ends with the last process that inherited the pipe, which may outlive this block.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)


if __name__ == "__main__":
    for number in ENDING_SIGNALS:  # These reach the whole group, which has yet to save.
        signal.signal(number, signal.SIG_IGN)
    for kept in without_noise(sys.stdin.buffer):
        with contextlib.suppress(OSError):  # With nowhere to write it reads on, or the command's writes would fail.
            os.write(1, kept)

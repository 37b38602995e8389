"""The connection to Ray: the one already open, a cluster at an address, or a private one on loopback."""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.errors import ConfigError, TfrlError, import_extra

# By default Ray listens on every interface, and finds its own address by way of a public one.
_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It applies on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_RUNNERS_PER_CPU = 4  # Beyond this they only take turns, and each holds a copy of TensorFlow.
_LONGEST_TEMP_PATH = 25  # Ray's sockets lie 80 characters below its folder, and a socket's path has 107.


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables. Afterwards all are as they were, including those that Ray set."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        _reread_switches()
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        _reread_switches()


def _reread_switches() -> None:
    """Ray reads two of its switches only on import, which may have been before they changed."""
    constants: Any = sys.modules.get("ray._private.ray_constants")
    if constants is not None:
        is_default_open = not constants.IS_WINDOWS_OR_OSX
        constants.ENABLE_RAY_CLUSTER = constants.env_bool("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", is_default_open)
        constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = constants.env_bool("RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)


with _environment(_LOOPBACK_ONLY):
    ray: Any = import_extra("ray", "ray", "num_env_runners above 0")
psutil: Any = import_extra("psutil", "ray", "num_env_runners above 0")  # Ray brings its own copy.

from tfrl.runners.remote import janitor  # noqa: E402  It needs psutil.


class _Session:
    """A connection that tfrl opened, and closes when the last algorithm that uses it does."""

    def __init__(self, address: str | None) -> None:
        self.address = address
        self.users = 0
        self.identity: tuple[str, str] | None = None
        self._folder: Path | None = None
        self._janitor: subprocess.Popen[bytes] | None = None
        self._made_token = False
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        atexit.register(self.close)
        try:
            self._start() if address is None else _join(address)
        except BaseException:
            self.identity = _identity()
            self.close()
            raise
        self.identity = _identity()

    def _start(self) -> None:
        if sys.platform == "win32":  # What follows rests on HOME and /tmp, which Ray does not use there.
            raise ConfigError(
                "On Windows, tfrl cannot keep a private Ray from reaching beyond this machine, so it starts none. "
                "Call ray.init() yourself first, give ray_address, or use WSL."
            )
        is_short = len(tempfile.gettempdir()) + len("/tfrl12345678") <= _LONGEST_TEMP_PATH
        self._folder = Path(tempfile.mkdtemp(prefix="tfrl", dir=None if is_short else "/tmp"))
        # Without this file in its home, Ray asks three cloud metadata services where it runs.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        self._write_token(self._folder / ".ray" / "auth_token")
        home = {"HOME": str(self._folder), "PYTHONUSERBASE": site.getuserbase()}
        # At Ray's usual low priority, any other busy process would starve the runners into seeming hung.
        with _environment(_LOOPBACK_ONLY | home | {"RAY_worker_niceness": "0"}):
            for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS"):
                os.environ.pop(name, None)
            self._janitor = subprocess.Popen(
                [sys.executable, "-P", janitor.__file__, str(os.getpid())],
                env=os.environ | {"PYTHONPATH": str(Path(psutil.__file__).parents[1])},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Out of reach of a kill of the driver's whole group.
            )
            ray.init(
                address="local",
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                num_cpus=max(psutil.cpu_count() or 1, 2),
                # Counting accelerators would also ask the cloud.
                num_gpus=0,
                resources={"TPU": 0},
                _temp_dir=str(self._folder),
                logging_level=logging.ERROR,
            )

    def _write_token(self, file: Path) -> None:
        """Ray's processes admit only callers with its token, and a process holds on to the first that it reads."""
        token = _tokens().get_raw_token(ignore_auth_mode=True)
        self._made_token = not token
        file.parent.mkdir(0o700)
        file.touch(0o600)
        file.write_text(token or secrets.token_hex(32))

    def close(self) -> None:
        atexit.unregister(self.close)
        processes = self._processes()
        try:
            if self.identity == _identity():  # Otherwise the user has shut it down, and may have another.
                with _environment({}):
                    ray.shutdown()
        finally:
            # Ray only signals its daemons, and leaves their children to notice.
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            if self._janitor is not None:
                self._janitor.kill()
                self._janitor.wait()
            _wait_for(processes)
            if self._made_token and not ray.is_initialized():
                _tokens().reset_cache()  # Or this process could not talk to the next Ray.
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
            if self._on_sigterm is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, self._on_sigterm)

    def _processes(self) -> list[Any]:
        """All that a private Ray has started. Its home marks them, even if it was interrupted half-way."""
        return [] if self._folder is None else janitor.started_with(str(self._folder), os.getpid())


def _tokens() -> Any:
    return ray._raylet.AuthenticationTokenLoader.instance()  # noqa: SLF001  Ray has no public way to it.


def _wait_for(processes: list[Any]) -> None:
    """Waits until each has ended. An orphan stays a zombie for as long as the system's first process likes."""
    for process in processes:
        for _ in range(50):
            try:
                process.wait(0.05)
                break
            except psutil.TimeoutExpired:
                with contextlib.suppress(psutil.Error):
                    if process.status() == psutil.STATUS_ZOMBIE:
                        break


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not (host and port.isdigit() and int(port) < 2**16)):
        raise ConfigError(
            f'ray_address must be "host:port" or "auto", not {address!r}. Run the script on a node of the '
            "cluster, or leave ray_address out for a private Ray."
        )
    host = host.strip("[]")
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            socket.create_connection((host, int(port)), timeout=10).close()
        with _environment(_LOOPBACK_ONLY if host in ("127.0.0.1", "localhost", "::1") else {}):
            ray.init(address=address, logging_level=logging.ERROR)
    except OSError as error:
        raise ConfigError(f"Could not join a Ray cluster at ray_address={address!r}: {error}") from error


def _identity() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


_lock = threading.RLock()
_session: _Session | None = None


class Connection:
    """One algorithm's use of Ray. A Ray that the user initialised is never shut down."""

    def __init__(self, address: str | None) -> None:
        global _session
        with _lock:
            if not ray.is_initialized():
                _session = _Session(address)
            elif address not in (None, "auto", current := ray.get_runtime_context().gcs_address):
                _report_other_address(str(address), current)
            self._identity = _identity()
            self._session = _session if _session and _session.identity == self._identity else None
            if self._session is not None:
                self._session.users += 1
        self.is_private = self._session is not None and self._session.address is None

    @property
    def is_open(self) -> bool:
        return self._identity is not None and self._identity == _identity()

    def check_open(self) -> None:
        """Comes before any call into Ray, which would otherwise start a new one with its own defaults."""
        if self._identity is None:
            raise TfrlError("This algorithm is closed, and its Ray actors are gone. Make or load another.")
        if not self.is_open:
            raise TfrlError("Ray was shut down while this algorithm was using it. Close the algorithm first.")

    def check_room(self, num_runners: int) -> None:
        cpus = ray.cluster_resources().get("CPU", 0)
        if num_runners > (most := int(_RUNNERS_PER_CPU * cpus)):
            place = "This machine" if self.is_private else "The Ray cluster"
            raise ConfigError(
                f"{place} is too small for num_env_runners={num_runners}: it has {cpus:g} CPUs, enough for "
                f"{most} runners at {_RUNNERS_PER_CPU} to a CPU. Lower num_env_runners, or use a larger cluster."
            )

    def close(self) -> None:
        with _lock:
            session, self._session, self._identity = self._session, None, None
            if session is not None:
                session.users -= 1
                if not session.users:
                    session.close()


def _report_other_address(wanted: str, current: str) -> None:
    if _session is not None and _session.identity == _identity():
        if _session.address != wanted:
            raise ConfigError(
                f"ray_address is {wanted!r}, but another algorithm here uses the Ray at {current}. Close it first."
            )
    else:
        warnings.warn(f"Ray is already initialised at {current}, which overrules ray_address.", stacklevel=2)


def cpu_share(count: int) -> float:
    """The CPUs that each of `count` new runners can reserve. Halves and quarters pack without gaps."""
    free = ray.available_resources().get("CPU", 0)
    return next((share for share in (1, 0.5, 0.25) if share * count <= free), 0)

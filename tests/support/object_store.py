"""An object store behind `tf.io.gfile`, with the rules of TensorFlow's GCS file system or of tensorflow-io's S3 one.

Both: there are only keys, and a folder is a prefix. A file is uploaded whole, at each flush and when it is closed. A
rename is a copy and then a deletion. Any request may fail, and `isdir` then answers False.

GCS: a process remembers for 5 s that a file or a folder exists, and the file's size. It refuses a file that is shorter
than it remembers. A folder that was made has an empty object, whose key ends in a slash.

S3: a rename moves every key that begins with the name, passes if there is none, and fails for an empty file. A `stat`
that fails says "not found". A read fetches half a mebibyte at a time.

The scheme is made up, so nothing here can reach a real store.
"""

import collections
import contextlib
import threading
import time
import types

import tensorflow as tf

from tfrl.storage import paths

SCHEME = "mockstore"
_CALLS = ("GFile", "exists", "isdir", "stat", "listdir", "makedirs", "rename", "remove")


def _error(kind, message):
    return kind(None, None, message)


class ObjectStore:
    """One bucket. `before(verb, key)` runs ahead of each request, and may raise, block or act as another process."""

    installed = None

    def __init__(self, rules):
        self.is_gcs, self.root = rules == "gcs", paths.RemotePath(SCHEME, paths.PurePosixPath("bucket"))
        self.objects, self.written_at = {}, {}
        self.before = lambda verb, key: None
        self.uploaded = collections.Counter()  # Bytes, by the thread that sent them.
        self.waited, self._remembered = 0.0, {}

    def install(self, monkeypatch):
        """Takes over the calls of `tf.io.gfile` for its own scheme, and lets tfrl's waits pass at once."""

        def routed(name, real):
            def call(path, *args, **kwargs):
                if not str(path).startswith(f"{SCHEME}://"):
                    return real(path, *args, **kwargs)
                return getattr(self, name)(self._key(path), *args, **kwargs)

            return call

        for name in _CALLS:
            monkeypatch.setattr(tf.io.gfile, name, routed(name, getattr(tf.io.gfile, name)))
        schemes = [*tf.io.gfile.get_registered_schemes(), SCHEME]
        monkeypatch.setattr(tf.io.gfile, "get_registered_schemes", lambda: schemes)
        monkeypatch.setattr(ObjectStore, "installed", self)
        monkeypatch.setattr(paths, "time", types.SimpleNamespace(sleep=self.wait))
        return self

    def wait(self, seconds):
        self.waited += seconds

    def wait_a_day(self):
        self.wait(86_401)
        self.written_at = {key: when - 86_401 for key, when in self.written_at.items()}

    @contextlib.contextmanager
    def as_another_process(self):
        """What is done inside has a cache of its own, and does not meet `before`."""
        own, self._remembered, self.before = (self._remembered, self.before), {}, lambda verb, key: None
        try:
            yield
        finally:
            self._remembered, self.before = own

    @staticmethod
    def away(*_):
        raise _error(tf.errors.UnavailableError, "The store is away.")

    def _key(self, path):
        bucket, _, key = str(path).removeprefix(f"{SCHEME}://").partition("/")
        assert bucket == "bucket", f"{path} is in somebody else's bucket."
        return key

    # Requests.

    def get(self, key, start, size):
        self.before("get", key)
        if (content := self.objects.get(key)) is None:
            raise _error(tf.errors.NotFoundError, key)
        data, known = content[start : start + size], self._recall(key)
        if len(data) < size and known and start + len(data) < known.length:
            raise _error(tf.errors.InternalError, f"{key} is shorter than it was.")
        return data

    def put(self, key, content, verb="put"):
        self.before(verb, key)
        self.objects[key], self.written_at[key] = content, time.time()
        self.uploaded[threading.current_thread()] += len(content) * (verb == "put")
        self._remembered.pop(key, None)

    def remove(self, key):
        self.before("delete", key)
        if self.objects.pop(key, None) is None and self.is_gcs:
            raise _error(tf.errors.NotFoundError, key)
        self._remembered.pop(key, None)

    def _list(self, prefix):
        self.before("list", prefix)
        return sorted(key for key in list(self.objects) if key.startswith(prefix))

    def _recall(self, key):
        since, found = self._remembered.get(key, (-9, None))
        return found if self.waited - since <= 5 else None

    def _look_up(self, key):
        """A file's details or, for a key that ends in a slash, a folder's. None if there is none."""
        if (found := self._recall(key)) is not None:
            return found
        if key.endswith("/"):
            content = b"" if key == "/" or self._list(key) else None
        else:
            self.before("head", key)
            content = self.objects.get(key)
        if content is not None:
            nanoseconds = self.written_at.get(key, 0) * 1e9
            found = types.SimpleNamespace(length=len(content), mtime_nsec=nanoseconds, is_directory=key.endswith("/"))
            if self.is_gcs:
                self._remembered[key] = self.waited, found
        return found

    # The calls of `tf.io.gfile`.

    def stat(self, key):
        for each in (key, key.rstrip("/") + "/"):
            with contextlib.suppress(*[] if self.is_gcs else [tf.errors.UnavailableError]):
                if found := self._look_up(each):
                    return found
        raise _error(tf.errors.NotFoundError, key)

    def exists(self, key):
        with contextlib.suppress(tf.errors.NotFoundError):
            return bool(self.stat(key))
        return False

    def isdir(self, key):
        with contextlib.suppress(tf.errors.OpError):
            return self.stat(key).is_directory
        return False

    def listdir(self, key):
        if not self.isdir(key):
            raise _error(tf.errors.NotFoundError, key)
        prefix = f"{key.rstrip('/')}/" if key else ""
        parts = {each.removeprefix(prefix).partition("/")[:2] for each in self._list(prefix)}
        return [name + slash * self.is_gcs for name, slash in parts if name]

    def makedirs(self, key):
        missing = []
        while self.is_gcs and key and not self.exists(key):
            missing, key = [key, *missing], key.rpartition("/")[0]
        for each in missing:
            self.put(f"{each}/", b"")

    def rename(self, key, target, overwrite):
        for each in [key] if self.is_gcs else self._list(key):
            if (content := self.objects.get(each)) is None:
                raise _error(tf.errors.NotFoundError, each)
            if not (content or self.is_gcs):
                raise _error(tf.errors.FailedPreconditionError, f"{each} is empty.")
            self.put(self._key(target) + each.removeprefix(key), content, "copy")
            self.remove(each)

    def GFile(self, key, mode):  # noqa: N802
        return _Reader(self, key) if "r" in mode else _Writer(self, key, mode)


class _Reader:
    def __init__(self, store, key):
        self._store, self._key, self._buffer, self._fetched, self._has_ended = store, key, b"", 0, False

    def read(self, size):
        request = 2**26 if self._store.is_gcs else 2**19
        while len(self._buffer) < size and not self._has_ended:
            data = self._store.get(self._key, self._fetched, request)
            self._buffer, self._fetched = self._buffer + data, self._fetched + len(data)
            self._has_ended = len(data) < request
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    def close(self):
        pass


class _Writer:
    def __init__(self, store, key, mode):
        self._store, self._key, self._is_sent = store, key, True
        self._content = bytearray(store.objects.get(key, b"") if "a" in mode else b"")

    def write(self, data):
        self._content += data
        self._is_sent = False

    def flush(self):
        if not self._is_sent:
            self._store.put(self._key, bytes(self._content))
            self._is_sent = True

    close = flush

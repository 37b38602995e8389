"""Starts two workers of `on_replicas.py`. It runs in a new network namespace, whose loopback is down."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SET_FLAGS, UP = 0x8914, 1

with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
cluster, workers = {"worker": ["127.0.0.1:20001", "127.0.0.1:20002"]}, []
try:
    for index in range(2):
        task = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        command = [sys.executable, Path(__file__).with_name("on_replicas.py"), "worker", sys.argv[1], str(index)]
        workers.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": task}))
    sys.exit(any(each.wait(timeout=400) for each in workers))
finally:
    for each in workers:
        each.kill()

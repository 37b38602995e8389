"""The example of a web service, over loopback."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def service(folder):
    """Gives a function that posts to it, and one that waits until it has learned so many. It ends by a kill."""
    command = [sys.executable, ROOT / "examples" / "live_service.py", folder, "--port", "0", "--wait", "1"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as run:
        try:
            port = int(run.stdout.readline().split()[-1])

            def post(path, body):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                    connection.request("POST", path, json.dumps(body))
                    reply = connection.getresponse()
                    return reply.status, json.load(reply)

            def learned(count):
                while (found := int(run.stdout.readline().split()[1])) < count:
                    pass
                assert found == count

            yield post, learned
        finally:
            run.kill()


def visits(post, count):
    """Germans click on hats, and the French on bags. Gives the share that clicked."""
    clicks = 0
    for visit in range(count):
        country, liked = [("de", "hat"), ("fr", "bag")][visit % 2]
        status, shown = post("/recommend", {"country": country, "age": 20 + visit % 50})
        assert status == 200
        if shown["item"] == liked:
            assert post("/click", {"id": shown["id"]}) == (200, {})
            clicks += 1
    return clicks / count


def test_it_learns_from_clicks_and_goes_on_after_a_kill(tmp_path):
    with service(tmp_path) as (post, learned):
        for round in range(1, 5):
            visits(post, 100)
            learned(100 * round)
        assert post("/click", {"id": "'; DROP TABLE decisions"})[0] == post("/recommend", [1])[0] == 400
        assert "no column 'age'" in post("/recommend", {"country": "de"})[1]["error"]
        assert post("/elsewhere", {})[0] == 404
    with service(tmp_path) as (post, learned):
        learned(400)
        assert visits(post, 100) > 0.75  # Items at random get a third.
        learned(500)

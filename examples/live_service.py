"""A web service that recommends an item, and learns from the clicks that it is told of.

    python examples/live_service.py FOLDER [--port 8080] [--wait 600]
    curl localhost:8080/recommend -d '{"country": "de", "age": 31}'    # {"id": "...", "item": "hat"}
    curl localhost:8080/click -d '{"id": "..."}'

Stop it in any way and start it again: it goes on where it was. It listens on this machine alone, and has no login.
"""

import argparse
import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import tfrl

LARGEST_BODY = 10_000  # Bytes.


def first_bandit() -> tfrl.Policy:
    """Its log stands for the one that you have. The folder's checkpoint takes over from the second start on."""
    rng = np.random.default_rng(0)
    choices = {"country": ["de", "fr"], "age": range(18, 80), "item": ["hat", "scarf", "bag"], "click": [0, 0, 0, 1]}
    log = {name: rng.choice(values, 60) for name, values in choices.items()}
    return tfrl.BanditTFPolicy.from_logs(log, ["country", "age"], "item", "click", config={"probability_floor": 0.02})


def make_server(live: tfrl.Live, port: int) -> ThreadingHTTPServer:
    """Answers each request in a thread of its own."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            try:
                if not 0 <= (size := int(self.headers.get("Content-Length", 0))) <= LARGEST_BODY:
                    raise ValueError(f"A request may have at most {LARGEST_BODY} bytes.")
                if not isinstance(body := json.loads(self.rfile.read(size)), dict):
                    raise ValueError("A request is a JSON object.")
                self.reply(*self.answer(body))
            except OSError as error:  # A full disk, say. The call has had no effect, so it may be sent again.
                self.reply(503, {"error": str(error)})
            except (ValueError, RecursionError) as error:  # A `tfrl.DataError` is one too, and names the cause.
                self.reply(400, {"error": str(error)})

        def answer(self, body: dict[str, object]) -> tuple[int, dict[str, object]]:
            if self.path == "/recommend":
                decision = live.act(body)
                return 200, {"id": decision.id, "item": decision.action}
            if self.path == "/click":
                live.reward(body.get("id"), 1.0)
                return 200, {}
            return 404, {"error": "Post to /recommend or /click."}

        def reply(self, status: int, body: dict[str, object]) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: object) -> None:
            """The journal is the log."""

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def keep_learning(live: tfrl.Live, stop: threading.Event, every: float) -> None:
    learned = 0
    while not stop.wait(every):
        try:
            before, learned = learned, live.learn()["num_learned_lifetime"]
        except tfrl.TfrlError:  # Nothing is lost, and the next call tries again.
            traceback.print_exc()
            continue
        if learned > before:
            print(f"Learned {learned} decisions", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="For the journal and the checkpoint.")
    parser.add_argument("--port", type=int, default=8080, help="0 takes any that is free.")
    parser.add_argument("--wait", type=float, default=600.0, help="Seconds after which an item counts as not clicked.")
    args = parser.parse_args()
    with tfrl.Live(first_bandit(), args.folder, wait=args.wait) as live, make_server(live, args.port) as server:
        stop = threading.Event()
        learner = threading.Thread(target=keep_learning, args=(live, stop, min(args.wait, 5.0)))
        learner.start()
        print(f"Listening on port {server.server_port}", flush=True)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            pass
        finally:
            stop.set()
            learner.join()


if __name__ == "__main__":
    main()

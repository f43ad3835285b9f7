"""Serves a model with llama.cpp, asks it for text without end, and prints the time per token.

It is a workload for `nodetune bench --command`, which also ends the server.
"""

import argparse
import http.client
import json
import socket
import subprocess
import time

REQUEST = {"prompt": "Once upon a time", "n_predict": 8, "ignore_eos": True, "temperature": 0}


def ask(port: int) -> float | None:
    """Return the milliseconds per token that a client saw, or None while the model loads."""
    connection, started = http.client.HTTPConnection("127.0.0.1", port), time.monotonic()
    try:
        connection.request("POST", "/completion", json.dumps(REQUEST))
        tokens = json.load(connection.getresponse()).get("tokens_predicted")
    except ConnectionRefusedError:
        return None
    finally:
        connection.close()
    return 1000 * (time.monotonic() - started) / tokens if tokens else None


def serve(model: str, threads: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["-m", model, "-t", threads, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(["llama-server", *options, "-c", "512", "--log-disable"]) as server:
        while server.poll() is None:
            if per_token := ask(port):
                print(f"{per_token:.3f} ms/token", flush=True)
            else:
                time.sleep(0.1)
    raise SystemExit(f"llama-server exited with {server.returncode}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--threads", default="1")
    serve(**vars(parser.parse_args()))

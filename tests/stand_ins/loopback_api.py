"""What the stand-in API servers on loopback share: their start, their kubeconfig and their JSON."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandInLoopbackApi(ThreadingHTTPServer):
    """Serves within a `with` block. `kubeconfig` is a file in `folder` that leads to it."""

    def __init__(self, folder, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.kubeconfig = folder / "kubeconfig"
        server = f"http://127.0.0.1:{self.server_port}"
        config = {
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "c", "user": {"token": "t"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "current-context": "c",
        }
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class JsonHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _body(self):
        return json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")

    def _answer(self, status, body=None, message=None):
        """Without a body, the answer is a Status."""
        refusal = {"kind": "Status", "code": status, "message": message or f"status {status}"}
        content = json.dumps(body or refusal).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

"""A web server on the loopback that serves a folder, and fails now and then."""

import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(folder, failures=0.0, has_ranges=True):
    """Yields the server, with its `url` and the `bytes_sent` and `num_failed` so far."""
    rng = random.Random(0)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            if not (file := folder / re.sub(r"^/(get\?name=)?|[?&].*", "", self.path)).is_file():
                return self.send_error(404)
            failure = rng.choice(["drop", "cut", "busy"]) if rng.random() < failures else None
            server.num_failed += bool(failure)
            self.close_connection = bool(failure)
            if failure in ("drop", "busy"):
                return self.send_error(503) if failure == "busy" else None
            content = file.read_bytes()
            span = has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            self.send_response(206 if span else 200)
            if span:
                self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{len(content)}")
                content = content[int(span[1]) : int(span[2]) + 1]
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            content = content[: len(content) // (1 + bool(failure))]
            server.bytes_sent += len(content)
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.bytes_sent = server.num_failed = 0
        server.handle_error = lambda *_: None  # a client that has seen enough hangs up
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""Enough of the Hugging Face Hub, on the loopback, for its own client to download from."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.helpers import Run, run_ranks

_ROUTES = {
    "info": r"/api/(?:model|dataset)s/([^/]+/[^/]+)(?:/revision/([^/]+))?()",
    "tree": r"/api/(?:model|dataset)s/([^/]+/[^/]+)/tree/([^/]+)(?:/(.+))?",
    "paths": r"/api/datasets/([^/]+/[^/]+)/paths-info/([^/]+)()",
    "file": r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)",
}


class Hub:
    def __init__(self, url):
        self.url, self._commits, self.downloaded, self.bytes_sent = url, {}, [], 0

    def push(self, name, folder, *branches):
        """Commits the folder as it is now, and returns the commit."""
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(f"{name} {len(self._commits)}".encode()).hexdigest()
        for revision in (commit, *(branches or ["main"])):
            self._commits[name, revision] = (commit, files)
        return commit

    def train(self, path, *overrides, recipe, ranks=1):
        arguments = ["--recipe", str(recipe), *overrides, f"run.dir={path}"]
        outcome = run_ranks(ranks, _train, self.url, _cache(), arguments)
        assert outcome.status == 0, outcome.output
        return Run(path, outcome.output)

    def answer(self, path, asked=()):
        """The status, the headers and the body."""
        routes = ((kind, re.fullmatch(route, path)) for kind, route in _ROUTES.items())
        kind, parts = next((each for each in routes if each[1]), (None, None))
        name, revision, file = (unquote(part or "") for part in parts.groups()) if parts else "..."
        if (name, revision or "main") not in self._commits:
            is_known = any(name == known for known, _ in self._commits)
            return 404, {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"}, b""
        commit, files = self._commits[name, revision or "main"]
        headers = {"X-Repo-Commit": commit}
        if kind == "info":
            listed = [{"rfilename": each} for each in files]
            return 200, {}, json.dumps({"id": name, "sha": commit, "siblings": listed}).encode()
        if kind in ("tree", "paths") and not file:
            listed = [
                {"type": "file", "path": each, "size": len(data), "oid": _digest(data)}
                for each, data in files.items()
                if kind == "tree" or each in asked
            ]
            return 200, {}, json.dumps(listed).encode()
        if file not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        return 200, headers | {"ETag": f'"{_digest(files[file])}"'}, files[file]


@contextmanager
def serving_hub(monkeypatch, cache):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
            status, headers, body = hub.answer(path := urlsplit(self.path).path, form.get("paths"))
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(body)}"
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            elif self.command == "GET" and "ETag" in headers:
                hub.downloaded.append(path.split("/", 5)[5])
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            hub.bytes_sent += len(body := b"" if self.command == "HEAD" else body)
            self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub = Hub(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        _point_at(hub.url, str(cache), monkeypatch.setattr)
        try:
            yield hub
        finally:
            server.shutdown()


def _point_at(url, cache, assign):
    """The libraries have read their variables as they were imported."""
    from datasets import config
    from huggingface_hub import HfFileSystem, constants, hf_api
    from transformers.utils import hub

    from ds_train.checkpoint.pretrained import _files_on_hub

    assign(constants, "ENDPOINT", url)
    assign(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    assign(constants, "HF_HUB_CACHE", cache)
    assign(hf_api.api, "endpoint", url)
    assign(config, "HF_ENDPOINT", url)
    if hasattr(hub, "_hf_api"):  # or it would retry an earlier test's address, for half a minute
        assign(hub, "_hf_api", None)
    HfFileSystem.clear_instance_cache()
    _files_on_hub.cache_clear()


def _cache():
    from huggingface_hub import constants

    return constants.HF_HUB_CACHE


def _train(url, cache, arguments):
    from ds_train.train import main

    _point_at(url, cache, setattr)
    main(arguments)


def _digest(data):
    return hashlib.sha1(data).hexdigest()

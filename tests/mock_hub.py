"""A Hugging Face Hub on the loopback interface: repository info, redirects, ranges and errors."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_secret"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> {file: bytes}; its commit is a hash of that
        self.gated = set()
        self.sent = 0  # bytes of files
        self.status = None  # answers every request with this
        self.down = False  # hangs up on every request
        self.drops = 0  # how many transfers break off half way
        self.flowing = threading.Event()  # while clear, transfers stall half way
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, repository):
        files = self.repositories[repository].items()
        return hashlib.sha1(b"".join(name.encode() + data for name, data in files)).hexdigest()

    def stop(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        file = re.fullmatch(r"(?:/cdn)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if hub.down:
            return None
        if hub.status or not (info or file):
            return self.answer(hub.status or 404)
        repository, revision, name = (info or file).groups()
        if repository not in hub.repositories:  # the Hub does not tell missing from private
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        files, commit = hub.repositories[repository], hub.commit(repository)
        if revision not in (None, "main", commit):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if info:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            body = json.dumps({"id": repository, "sha": commit, "siblings": siblings})
            return self.answer(200, body=body.encode())
        if path.startswith("/cdn/"):
            return self.transfer(files[name])
        if repository in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.answer(
            302, {"Location": f"{hub.url}/cdn{self.path}", **self.describe(files[name], commit)}
        )

    do_HEAD = do_GET

    def describe(self, data, commit):
        etag = hashlib.sha256(data).hexdigest()
        return {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(data)}

    def transfer(self, whole):
        hub, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(asked[1]), int(asked[2] or len(whole)) + 1) if asked else (0, len(whole))
        data = whole[start:end]
        span = {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{len(whole)}"}
        self.answer(206 if asked else 200, (span if asked else {}) | {"Content-Length": len(data)})
        if self.command == "HEAD":
            return
        with suppress(ConnectionError):
            self.send(data[: len(data) // 2])
            hub.flowing.wait()
            if hub.drops:
                hub.drops -= 1
            else:
                self.send(data[len(data) // 2 :])

    def send(self, data):
        self.server.sent += len(data)
        self.wfile.write(data)

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

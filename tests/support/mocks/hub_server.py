"""As much of the Hugging Face Hub, on loopback, as the real client needs to create a repository and commit to it."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER = "lab"
TOKEN = "hf_aTokenOfThisTest"


class MockHub:
    """The server's state. Weights go through Git LFS, as they do where the client has no Xet."""

    def __init__(self):
        self.url = ""
        self.repositories = {}
        self.is_full = False
        self._large_files = {}

    def answer(self, method, path, body):
        """Returns the status and the JSON of the answer."""
        if path == "/api/whoami-v2":
            return 200, {"name": USER, "type": "user"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            return 200, {"objects": list(map(self._offer_upload, json.loads(body)["objects"]))}
        if method == "PUT":
            self._large_files[path.rpartition("/")[2]] = body
            return 200, {}
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?(\w*).*", path).groups()
        if name not in self.repositories:
            return 404, {"error": "Repository not found"}
        return getattr(self, f"_{action or 'describe'}")(name, body)

    def _create(self, request):
        name = f"{request['organization']}/{request['name']}"
        is_private = request.get("private") or request.get("visibility") == "private"
        self.repositories.setdefault(name, {"private": bool(is_private), "files": {}})
        return 200, {"url": f"{self.url}/{name}"}

    def _offer_upload(self, item):
        return item | {"actions": {"upload": {"href": f"{self.url}/large/{item['oid']}"}}}

    def _describe(self, name, body):
        return 200, {"id": name, "private": self.repositories[name]["private"], "sha": "0" * 40}

    def _tree(self, name, body):
        files = self.repositories[name]["files"]
        return 200, [{"type": "file", "path": path, "size": len(data), "oid": "0" * 40} for path, data in files.items()]

    def _preupload(self, name, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}

    def _commit(self, name, body):
        if self.is_full:
            return 400, {"error": "The storage limit is reached"}
        files = self.repositories[name]["files"]
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self._large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}


@contextmanager
def serve_hub():
    hub = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command == "PUT" or self.headers.get("Authorization") == f"Bearer {TOKEN}":
                status, answer = hub.answer(self.command, self.path.partition("?")[0], body)
            else:
                status, answer = 401, {"error": "Invalid credentials"}
            content = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        server.shutdown()

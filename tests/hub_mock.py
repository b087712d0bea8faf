"""A loopback server with the Hub's endpoints for creating a model repository and committing to it."""

import base64
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=lambda: {".gitattributes": b""})


class HubHandler(BaseHTTPRequestHandler):
    def send_json(self, value, status=200, **headers):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, header in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            self.send_header(name, header)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        name = "/".join(self.path.partition("?")[0].split("/")[3:5])
        if repository := self.server.repositories.get(name):
            siblings = [{"rfilename": file} for file in repository.files]
            self.send_json({"id": name, "private": repository.private, "sha": "a" * 40, "siblings": siblings})
        else:
            self.send_json({"error": "Repository not found"}, 404, **{"X-Error-Code": "RepoNotFound"})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://{self.headers['Host']}"
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            if request["organization"] == "forbidden":
                return self.send_json({"error": "You cannot create a model under this namespace"}, 403)
            status = 409 if name in self.server.repositories else 200
            is_private = bool(request.get("private")) or request.get("visibility") == "private"
            self.server.repositories.setdefault(name, Repository(is_private))
            return self.send_json({"url": f"{url}/{name}"}, status)
        name = "/".join(self.path.split("/")[3:5])
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.send_json(
                {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        if "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.repositories[name].files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            return self.send_json({"commitUrl": f"{url}/{name}/commit/{'b' * 40}", "commitOid": "b" * 40})
        return self.send_json({})

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub():
    """Yield the server's URL, and its repositories by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.repositories
        finally:
            server.shutdown()

"""A stand-in for the Hub's write interface, for the real huggingface-hub client to talk to."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

TOKEN = "hf_standInToken"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.refusal, self.stages = {}, None, ["RUNNING", "BUILDING", "APP_STARTING", "RUNNING"]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def add(self, name, /, files=None, **facts):
        self.repos[name] = {"files": files or {}, "secrets": {}, "variables": {}, "private": False, **facts}

    def answer(self, method, path, body):
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            if self.refusal:
                return self.refusal, {"error": "refused"}
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            self.add(name, **asked | {"private": asked.get("visibility") == "private" or asked.get("private", False)})
            return 200, {"url": f"{self.url}/{name}"}
        name, action = re.fullmatch(r"/api/(?:spaces|models)/([^/]+/[^/]+)/?([^/]*).*", path).groups()
        if name not in self.repos:
            return 404, {"error": "Repository not found"}
        return 200, getattr(self, f"{method}_{action or 'info'}".lower())(name, self.repos[name], body)

    def get_info(self, name, repo, _):
        card = repo["files"].get("README.md", b"------").decode().split("---")[1]
        host = f"https://{name.replace('/', '-')}.example.invalid"
        about = {"id": name, "private": repo["private"], "gated": repo.get("gated", False), "host": host}
        return about | {"cardData": yaml.safe_load(card), "siblings": [{"rfilename": path} for path in repo["files"]]}

    def get_tree(self, _, repo, __):
        return [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in repo["files"]]

    def get_runtime(self, *_):
        stage = self.stages.pop(0) if len(self.stages) > 1 else self.stages[0]
        return {"stage": stage, "hardware": {}, "errorMessage": f"pip failed with {TOKEN}"}

    def get_secrets(self, _, repo, __):
        return {key: {"key": key} for key in repo["secrets"]}

    def post_secrets(self, _, repo, body):
        repo["secrets"][json.loads(body)["key"]] = json.loads(body)["value"]

    def get_variables(self, _, repo, __):
        return {key: {"key": key, "value": value} for key, value in repo["variables"].items()}

    def delete_variables(self, _, repo, body):
        del repo["variables"][json.loads(body)["key"]]
        return {}

    def post_hardware(self, _, repo, body):
        repo["hardware"] = json.loads(body)["flavor"]
        return {"stage": "BUILDING", "hardware": {}}

    def put_settings(self, _, repo, body):
        repo["private"] = "private" in body.decode()

    def post_preupload(self, _, __, body):
        return {
            "files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
        }

    def post_commit(self, name, repo, body):
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                repo["files"][change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del repo["files"][change["value"]["path"]]
        return {"commitUrl": f"{self.url}/{name}/commit/0", "commitOid": "0"}


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        public = not self.server.repos.get(self.path.removeprefix("/api/models/"), {"private": True})["private"]
        if self.headers.get("authorization") == f"Bearer {TOKEN}" or (public and self.command == "GET"):
            status, answer = self.server.answer(self.command, self.path.split("?")[0], body)
        else:
            status, answer = 401, {"error": "Invalid credentials in Authorization header"}
        self.send_response(status)
        if status >= 400:
            self.send_header("X-Error-Message", answer["error"])
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_PUT = do_DELETE = serve  # noqa: N815

    def log_message(self, *_):
        pass

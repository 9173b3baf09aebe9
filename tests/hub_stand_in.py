"""A Hub on loopback, answering the requests that `huggingface_hub` makes to upload and download."""

import base64
import hashlib
import json
import math
import re
import threading
import time
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standInWriteToken0123456789"
READ_TOKEN = "hf_standInReadToken0123456789"
PART_BYTES = 200_000
REPO = r"(?P<name>[\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return hashlib.sha1(
            repr(sorted((name, hash(content)) for name, content in self.files.items())).encode()
        ).hexdigest()


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.large_files = {}
        self.parts = {}
        self.bodies = []  # Every byte that was sent, committed or not.
        self.fault = None  # (part of a path, an HTTP status, "gated", "cut" or "cut after acting")
        self.faults_left = math.inf
        self.fault_headers = {"Retry-After": "0"}
        self.xet_uploads = []
        self.large_mode = "lfs"  # Or "xet", for a repository that knows its files by their Xet hash.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def route(self):
        path = unquote(urlsplit(self.path).path)
        fault = self.server.fault[1] if self.server.fault and self.server.fault[0] in path else None
        if fault:
            self.server.faults_left -= 1
            self.server.fault = self.server.fault if self.server.faults_left else None
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length // 2 if fault == "cut" else length)
        self.server.bodies.append(self.body)
        self.is_silent = fault in ("cut", "cut after acting")
        if fault == "cut":
            return None
        if fault == "gated":
            return self.reply({"error": "Access is restricted"}, 403, {"X-Error-Code": "GatedRepo"})
        if isinstance(fault, int):
            return self.reply({"error": "Fault"}, fault, self.server.fault_headers)
        for methods, pattern, action in ROUTES:
            if self.command in methods and (match := re.fullmatch(pattern, path)):
                return self.authorize(action, match.groupdict())
        return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})

    do_GET = do_HEAD = do_POST = do_PUT = route

    def authorize(self, action, arguments):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        writes = (Handler.create, Handler.preupload, Handler.batch, Handler.xet_token, Handler.commit)
        if action in writes and token != TOKEN:
            return self.reply({"error": "No write access"}, 403 if token == READ_TOKEN else 401)
        if "name" in arguments:
            repo = self.server.repos.get(arguments["name"])
            if repo is None or (repo.private and token not in (TOKEN, READ_TOKEN)):
                return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
            arguments["repo"] = repo
        return action(self, **arguments)

    def reply(self, content, status=200, headers=None):
        if self.is_silent:
            return
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization'] or 'owner'}/{request['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(request.get("visibility") == "private", {".gitattributes": b"\n"}))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def validate(self):
        self.reply({"errors": [], "warnings": []})

    def info(self, name, repo):
        siblings = [{"rfilename": path} for path in repo.files]
        self.reply({"id": name, "private": repo.private, "sha": repo.sha, "siblings": siblings})

    def tree(self, name, repo, folder):
        files = [(path, data) for path, data in repo.files.items() if path.startswith(folder.strip("/"))]
        self.reply([{"type": "file", "path": path, "size": len(data), "oid": blob_id(data)} for path, data in files])

    def download(self, name, repo, path):
        if path not in repo.files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha})
        return self.reply(repo.files[path], 200, {"ETag": f'"{blob_id(repo.files[path])}"', "X-Repo-Commit": repo.sha})

    def preupload(self, name, repo):
        request = json.loads(self.body)
        ignored = request.get("gitIgnore", repo.files.get(".gitignore", b"").decode()).split()

        def describe(path):
            is_large, data = path.endswith(".safetensors"), repo.files.get(path)
            return {
                "path": path,
                "uploadMode": self.server.large_mode if is_large else "regular",
                "shouldIgnore": any(fnmatch(path, pattern) for pattern in ignored),
                "oid": data and (hashlib.sha256(data).hexdigest() if is_large else blob_id(data)),
            }

        self.reply({"files": [describe(file["path"]) for file in request["files"]]})

    def xet_token(self, name, repo):
        self.reply({"casUrl": f"{self.server.url}/xet", "accessToken": "xet", "exp": int(time.time()) + 3600})

    def xet_upload(self, kind):
        """Xet sends compressed chunks, which this doesn't put together again."""
        self.server.xet_uploads.append((kind, self.body))
        self.reply({"was_inserted": True, "result": 1})

    def batch(self, name, repo):
        objects = json.loads(self.body)["objects"]
        for entry in (entry for entry in objects if entry["oid"] not in self.server.large_files):
            url = f"{self.server.url}/storage/{entry['oid']}"
            parts = {str(part + 1): f"{url}/{part + 1}" for part in range(-(-entry["size"] // PART_BYTES))}
            entry["actions"] = {"upload": {"href": url, "header": {"chunk_size": str(PART_BYTES), **parts}}}
        self.reply({"objects": objects, "transfer": "multipart"})

    def put_part(self, oid, part):
        self.server.parts[oid, int(part)] = self.body
        self.reply(b"", 200, {"ETag": part})

    def join_parts(self, oid):
        data = b"".join(self.server.parts[oid, part["partNumber"]] for part in json.loads(self.body)["parts"])
        if hashlib.sha256(data).hexdigest() != oid:
            return self.reply({"error": "Wrong hash"}, 400)
        self.server.large_files[oid] = data
        return self.reply({})

    def large_file(self, oid):
        return f"xet:{oid}".encode() if self.server.xet_uploads else self.server.large_files[oid]

    def commit(self, name, repo):
        for line in self.body.splitlines()[1:]:
            kind, value = json.loads(line).values()
            if kind == "deletedFile":
                del repo.files[value["path"]]
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.large_file(value["oid"])
            else:
                repo.files[value["path"]] = base64.b64decode(value["content"])
        repo.commits += 1
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha})


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


ROUTES = [
    ("POST", "/api/repos/create", Handler.create),
    ("POST", "/api/validate-yaml", Handler.validate),
    ("POST", f"/api/models/{REPO}/preupload/main", Handler.preupload),
    ("POST", f"/api/models/{REPO}/commit/main", Handler.commit),
    ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", Handler.batch),
    ("GET", f"/api/models/{REPO}/xet-write-token/main", Handler.xet_token),
    ("POST", "/xet/v1/(?P<kind>xorbs|shards).*", Handler.xet_upload),
    ("PUT", r"/storage/(?P<oid>\w+)/(?P<part>\d+)", Handler.put_part),
    ("POST", r"/storage/(?P<oid>\w+)", Handler.join_parts),
    ("GET", rf"/api/models/{REPO}(?:/revision/\w+)?", Handler.info),
    ("GET", rf"/api/models/{REPO}/tree/\w+(?P<folder>.*)", Handler.tree),
    ("GET HEAD", rf"/{REPO}/resolve/\w+/(?P<path>.+)", Handler.download),
]

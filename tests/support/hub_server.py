"""A Hub on loopback. It speaks the protocol that huggingface_hub's source defines, with Xet off.

Like the Hub, it pages listings, redirects large files to storage, takes them in one part or several,
refuses a commit that names an object it was never sent, and applies a commit whole or not at all.
"""

import base64
import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

TOKEN = "hf_dummy_token_for_tests"
READ_TOKEN = "hf_dummy_read_token"
USER = "acme"
PAGE_ENTRIES = 5
PART_BYTES = 100_000


def is_large(name):
    return name.endswith((".safetensors", ".gguf", ".bin"))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.reply = (
            status,
            {"error": message},
            {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}),
        )


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    # Every commit's files, oldest first.
    commits: dict = field(default_factory=dict)

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[git_id(repr((len(self.commits), files)).encode())] = files


@dataclass
class Fault:
    method: str
    pattern: str
    # An HTTP status, "drop" to close the connection half-way through the reply, or "stall" to send none.
    outcome: int | str
    times: float


class Hub:
    def __init__(self):
        self.repos = {}
        self.objects = {}
        self.parts = {}
        self.faults = []
        # (method, path, bytes sent) of every request, and the hash of every large file received.
        self.requests = []
        self.received = []
        self.honours_ranges = True
        # Whether large files are offered through Xet, whose storage then never answers.
        self.offers_xet = False
        self.stalled, self.stopped = threading.Event(), threading.Event()
        # Called with a commit's files before they are stored.
        self.on_commit = lambda files: None
        self.lock = threading.RLock()
        # Large files are served from another origin, as on the Hub.
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)

    def publish(self, repo_id, files, **settings):
        """Commit a dict of files, or a folder's, in place of whatever the repository held."""
        if not isinstance(files, dict):
            files = {
                path.relative_to(files).as_posix(): path.read_bytes()
                for path in files.rglob("*")
                if path.is_file()
            }
        self.objects |= {sha256(data): data for name, data in files.items() if is_large(name)}
        repo = self.repos.setdefault(repo_id, Repository(**settings))
        repo.commit(dict(files))
        return repo

    def fail(self, method, pattern, outcome, times=float("inf")):
        self.faults.append(Fault(method, pattern, outcome, times))

    def fault_for(self, method, path):
        for fault in self.faults:
            if fault.times > 0 and fault.method == method and re.search(fault.pattern, path):
                fault.times -= 1
                return fault.outcome
        return None

    def downloaded_bytes(self, data):
        return sum(
            sent for method, path, sent in self.requests if (method, path) == ("GET", f"/cdn/{sha256(data)}")
        )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    REPO = r"([^/]+/[^/]+)"
    ROUTES = (
        ("GET", "/api/whoami-v2", "whoami"),
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate"),
        ("GET", f"/api/models/{REPO}(?:/revision/(.+))?", "info"),
        ("GET", f"/api/models/{REPO}/tree/([^/]+)", "tree"),
        ("GET", f"/api/models/{REPO}/auth-check/write", "auth_check"),
        ("POST", f"/api/models/{REPO}/preupload/main", "preupload"),
        ("POST", f"/api/models/{REPO}/commit/main", "commit"),
        ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", "batch"),
        ("PUT", r"/store/(\w+)(?:/(\d+))?", "put"),
        ("POST", r"/store/(\w+)", "complete"),
        ("POST", "/verify", "verify"),
        ("GET", f"/{REPO}/resolve/([^/]+)/(.+)", "resolve"),
        ("GET", r"/cdn/(\w+)", "cdn"),
        ("GET", "/xet-token", "xet_token"),
    )

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def answer(self):
        self.hub = self.server.hub
        address = urlsplit(self.path)
        path, self.query = unquote(address.path), parse_qs(address.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        with self.hub.lock:
            fault = self.hub.fault_for(self.command, path)
        if fault == "stall" or (self.hub.offers_xet and "/reconstructions/" in path):
            self.hub.stalled.set()
            self.close_connection = self.hub.stopped.wait()
            return
        with self.hub.lock:
            try:
                if isinstance(fault, int):
                    raise Refusal(
                        fault, "Invalid credentials in Authorization header" if fault == 401 else "Injected"
                    )
                status, body, headers = self.route(path)
            except Refusal as refusal:
                status, body, headers = refusal.reply
            if not isinstance(body, bytes):
                body, headers = json.dumps(body).encode(), headers | {"Content-Type": "application/json"}
            sent = b"" if self.command == "HEAD" else body[: len(body) // 2] if fault == "drop" else body
            self.hub.requests.append((self.command, path, len(sent)))
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(sent)
        self.close_connection = fault == "drop"

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, path):
        if self.token not in ("", TOKEN, READ_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        for method, pattern, name in self.ROUTES:
            if method == self.command.replace("HEAD", "GET") and (found := re.fullmatch(pattern, path)):
                return getattr(self, name)(*found.groups())
        raise Refusal(404, "No such route")

    def readable(self, repo_id, revision=None):
        repo = self.hub.repos.get(repo_id)
        if repo is None or (repo.private and not self.token):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return repo, commit

    def require_writer(self, owner):
        if not self.token:
            raise Refusal(401, "Invalid username or password.")
        if self.token != TOKEN or owner != USER:
            raise Refusal(403, f"You don't have the rights to write under the namespace {owner}")

    def writable(self, repo_id):
        repo, _ = self.readable(repo_id)
        self.require_writer(repo_id.split("/")[0])
        return repo

    def whoami(self):
        role = "write" if self.token == TOKEN else "read"
        return 200, {"type": "user", "name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}}, {}

    def auth_check(self, repo_id):
        self.writable(repo_id)
        return 200, b"OK", {}

    def create(self):
        request = json.loads(self.body)
        self.require_writer(request["organization"])
        repo_id = f"{request['organization']}/{request['name']}"
        reply = {"url": f"{self.hub.url}/{repo_id}"}
        if repo_id in self.hub.repos:
            return 409, reply | {"error": "You already created this model repo"}, {}
        private = request.get("visibility") == "private" or bool(request.get("private"))
        self.hub.publish(repo_id, {".gitattributes": b"*.safetensors filter=lfs\n"}, private=private)
        return 200, reply, {}

    def validate(self):
        front = re.match(r"---\r?\n(.*?)\n---", json.loads(self.body)["content"], re.DOTALL)
        base = (yaml.safe_load(front[1]) if front else {}).get("base_model", "a/b")
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base):
            return 400, {"errors": [{"message": '"base_model" is not a valid model id'}]}, {}
        return 200, {"errors": [], "warnings": []}, {}

    def info(self, repo_id, revision):
        repo, commit = self.readable(repo_id, revision)
        siblings = [{"rfilename": name} for name in repo.commits[commit]]
        return 200, {"id": repo_id, "sha": commit, "private": repo.private, "siblings": siblings}, {}

    def tree(self, repo_id, revision):
        repo, commit = self.readable(repo_id, revision)
        files = repo.commits[commit]
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": name, "oid": git_id(name.encode())} for name in folders]
        for name, data in sorted(files.items()):
            entries.append({"type": "file", "path": name, "size": len(data), "oid": git_id(data)})
            if is_large(name):
                lfs = {"oid": sha256(data), "size": len(data), "pointerSize": 132}
                entries[-1] |= {"oid": git_id(repr(lfs).encode()), "lfs": lfs}
        start = int(self.query.get("cursor", [0])[0])
        stop = start + PAGE_ENTRIES
        link = f'<{self.hub.url}/api/models/{repo_id}/tree/{commit}?cursor={stop}>; rel="next"'
        return 200, entries[start:stop], {"Link": link} if stop < len(entries) else {}

    def resolve(self, repo_id, revision, name):
        repo, commit = self.readable(repo_id, revision)
        if repo.gated:
            raise Refusal(403 if self.token else 401, "Access to this model is restricted", "GatedRepo")
        if name not in repo.commits[commit]:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        data, headers = repo.commits[commit][name], {"X-Repo-Commit": commit}
        if is_large(name):
            linked = {"X-Linked-Etag": f'"{sha256(data)}"', "X-Linked-Size": len(data)}
            if self.hub.offers_xet:
                linked |= {"X-Xet-Hash": sha256(data), "X-Xet-Refresh-Route": f"{self.hub.url}/xet-token"}
            return 302, b"", headers | linked | {"Location": f"{self.hub.storage_url}/cdn/{sha256(data)}"}
        return self.ranged(data, headers | {"ETag": f'"{git_id(data)}"'})

    def xet_token(self):
        access = {"casUrl": self.hub.storage_url, "accessToken": TOKEN, "exp": 1 << 32}
        names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
        return 200, access, dict(zip(names, access.values(), strict=True))

    def cdn(self, oid):
        if self.token:
            raise Refusal(400, "Storage takes no token")
        return self.ranged(self.hub.objects[oid], {})

    def ranged(self, data, headers):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted or not self.hub.honours_ranges:
            return 200, data, headers
        first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        if first > last:
            raise Refusal(416, "Range not satisfiable")
        return 206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}

    def preupload(self, repo_id):
        files = self.writable(repo_id).files
        replies = []
        for name in (file["path"] for file in json.loads(self.body)["files"]):
            replies.append(
                {"path": name, "uploadMode": "lfs" if is_large(name) else "regular", "shouldIgnore": False}
            )
            if name in files:
                replies[-1]["oid"] = (sha256 if is_large(name) else git_id)(files[name])
        return 200, {"files": replies}, {}

    def batch(self, repo_id):
        self.writable(repo_id)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] in self.hub.objects:
                continue
            upload = {"href": f"{self.hub.url}/store/{item['oid']}"}
            if item["size"] > PART_BYTES:
                parts = range(1, -(-item["size"] // PART_BYTES) + 1)
                upload["header"] = {"chunk_size": str(PART_BYTES)} | {
                    str(n): f"{upload['href']}/{n}" for n in parts
                }
            item["actions"] = {"upload": upload, "verify": {"href": f"{self.hub.url}/verify"}}
        return 200, {"transfer": "basic", "objects": objects}, {}

    def put(self, oid, part):
        if part is None:
            return self.keep(oid, self.body)
        self.hub.parts[sha256(self.body)] = self.body
        return 200, b"", {"ETag": sha256(self.body)}

    def complete(self, oid):
        return self.keep(
            oid, b"".join(self.hub.parts[part["etag"]] for part in json.loads(self.body)["parts"])
        )

    def keep(self, oid, data):
        if sha256(data) != oid:
            raise Refusal(400, "The data does not have the announced hash")
        self.hub.objects[oid] = data
        self.hub.received.append(oid)
        return 200, b"", {}

    def verify(self):
        if json.loads(self.body)["oid"] not in self.hub.objects:
            raise Refusal(404, "No such object")
        return 200, {}, {}

    def commit(self, repo_id):
        repo = self.writable(repo_id)
        files = dict(repo.files)
        for line in self.body.splitlines():
            match json.loads(line):
                case {"key": "header", "value": header}:
                    if header.get("parentCommit", repo.head) != repo.head:
                        raise Refusal(412, "A commit has happened since")
                case {"key": "file", "value": {"path": name, "content": content}} if not is_large(name):
                    files[name] = base64.b64decode(content)
                case {"key": "lfsFile", "value": {"path": name, "oid": oid}} if oid in self.hub.objects:
                    files[name] = self.hub.objects[oid]
                case {"key": "deletedFile", "value": {"path": name}} if name in files:
                    del files[name]
                case other:
                    raise Refusal(400, f"Invalid {other['key']} {other['value']['path']}")
        self.hub.on_commit(files)
        repo.commit(files)
        return 200, {"commitOid": repo.head, "commitUrl": f"{self.hub.url}/{repo_id}/commit/{repo.head}"}, {}


def point_client_at(url, home, monkeypatch):
    """For this process and its children: a dummy token, an empty cache, Xet off. Here, no pauses."""
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    settings = {
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    for name, value in (settings | {"HF_ENDPOINT": url, "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    for module in (_http, file_download):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda seconds: None})
        )


@contextlib.contextmanager
def running_hub(home, monkeypatch):
    hub = Hub()
    point_client_at(hub.url, home, monkeypatch)
    for server in hub.servers:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stopped.set()
        for server in hub.servers:
            server.shutdown()
            server.server_close()

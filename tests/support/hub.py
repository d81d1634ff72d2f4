"""A Hub on loopback, with just enough of the protocol for the real client."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
WRITE_TOKEN = "token-that-writes"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        self.reply({"error": code}, status, X_Error_Code=code)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if path == "/api/whoami-v2":
            if self.headers["Authorization"] != f"Bearer {WRITE_TOKEN}":
                return self.refuse(401, "BadToken")
            return self.reply(
                {"name": "lab", "orgs": [], "auth": {"accessToken": getattr(hub, "token", {"role": "write"})}}
            )
        match = re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?", path
        )
        if match and match[1] == "lab/busy":
            return self.refuse(429, "TooManyRequests")
        if not match or match[1] not in hub.repositories:
            return self.refuse(401, "RepoNotFound")
        repo, action, revision, name = match.groups()
        files = hub.repositories[repo]
        if revision not in (None, COMMIT, *hub.revisions):
            return self.refuse(404, "RevisionNotFound")
        if action == "tree":
            return self.reply(
                [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in files.items()
                ]
            )
        if action != "resolve":
            # As the Hub cuts short the list of a large dataset.
            listed = list(files)[: 2 if "/datasets/" in self.path else None]
            siblings = [{"rfilename": file} for file in listed]
            return self.reply({"id": repo, "sha": COMMIT, "siblings": siblings, "private": repo in hub.private})
        if repo in hub.gated:
            return self.refuse(403, "GatedRepo")
        if name not in files:
            return self.refuse(404, "EntryNotFound")
        hub.downloaded += [name] * (self.command == "GET")
        return self.reply(files[name], X_Repo_Commit=COMMIT, ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if hub.refuses_uploads:
            return self.refuse(403, "QuotaExceeded")
        if self.path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            hub.created = json.loads(body)
            if repo not in hub.repositories and (
                hub.created.get("private") or hub.created.get("visibility") == "private"
            ):
                hub.private.append(repo)
            hub.repositories.setdefault(repo, {})
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if action == "preupload":
            return self.reply(
                {
                    "files": [
                        file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]
                    ]
                }
            )
        added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        hub.repositories[repo] |= {file["path"]: base64.b64decode(file["content"]) for file in added}
        return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.revisions, self.gated, self.downloaded = {}, ["main"], [], []
        self.private = []
        self.refuses_uploads = False

    def publish(self, repo, folder):
        self.repositories[repo] = {
            p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
        }

    def close(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serving():
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.close()

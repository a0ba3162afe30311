"""A hub inside the process: huggingface_hub's own client runs, and its requests are answered from folders."""

import hashlib
import importlib
import re
from contextlib import contextmanager
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub.utils import _http

COMMIT = "c0" * 20
TOKEN = "secret"


class FakeHub:
    def __init__(self):
        self.folders = {}
        self.downloaded = []
        """The files that were sent whole."""
        self.is_reachable = True
        self._library = importlib.import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])

    @contextmanager
    def serving(self):
        transport = self._library.MockTransport(self._answer)
        huggingface_hub.set_client_factory(lambda: self._library.Client(transport=transport))
        try:
            yield self
        finally:
            huggingface_hub.set_client_factory(_http.default_client_factory)

    def _answer(self, request):
        answer = self._library.Response
        if not self.is_reachable:
            raise self._library.ConnectError("There is no network.")
        path = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?(\w*)/?([^/]*)/?(.*)", unquote(request.url.path))
        name, action, revision, file = path.groups() if path else [None] * 4
        if name not in self.folders or request.headers.get("authorization") != f"Bearer {TOKEN}":
            return answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in ("", "main", COMMIT):
            return answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder = self.folders[name]
        files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        files[".gitattributes"] = b"*.gguf filter=lfs"
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if action == "tree" and not file:
            return answer(
                200, json=[{"type": "file", "path": at, "size": len(files[at]), "oid": tags[at]} for at in files]
            )
        if action in ("", "revision"):
            return answer(200, json={"id": name, "sha": COMMIT, "siblings": [{"rfilename": at} for at in files]})
        if file not in files:
            return answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{tags[file]}"'}
        if request.method == "HEAD":
            return answer(200, headers=headers | {"Content-Length": str(len(files[file]))})
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            return answer(206, content=files[file][int(part[1]) : int(part[2]) + 1])
        self.downloaded.append(file)
        return answer(200, headers=headers, content=files[file])

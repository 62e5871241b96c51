"""A stand-in for the Hugging Face Hub: the routes that huggingface_hub uses for datasets, with Git LFS, and for Xet
only the upload tokens.

Like the Hub, it keeps large files on another host, to which it redirects, and answers 401 for a dataset that the
caller may not know of.
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

from tests.servers.base import Reply, Server, ranged

TOKEN = "hf_loopbacktoken"
FIRST_COMMIT = "f" * 40
_REPOSITORY = r"([^/]+/[^/]+?)"


@dataclass
class Repository:
    private: bool = False
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.zip filter=lfs\n"})
    large: set = field(default_factory=set)
    commits: list = field(default_factory=list)  # the paths that each added
    branches: dict = field(default_factory=dict)  # a Repository for each, other than main


def _json(value, status=200):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


def _error(status, code):
    return Reply(status, b'{"error": "refused"}', {"Content-Type": "application/json", "X-Error-Code": code})


def _file(request, data):
    return ranged(request, len(data), lambda start, stop: data[start:stop])


class LargeFiles(Server):
    def __init__(self):
        self.objects = {}
        super().__init__()

    def answer(self, request):
        name = request.path.lstrip("/")
        if request.method != "PUT":
            return _file(request, self.objects[name])
        if hashlib.sha256(request.body).hexdigest() != name:
            return Reply(400)
        self.objects[name] = request.body
        return Reply(200)


class HubServer(Server):
    def __init__(self):
        self.repositories, self.storage = {}, LargeFiles()
        super().__init__()

    def stop(self):
        super().stop()
        self.storage.stop()

    def answer(self, request):
        path, owner = urlsplit(request.target).path, request.headers.get("authorization") == f"Bearer {TOKEN}"
        if path == "/api/repos/create":
            return self._create(json.loads(request.body)) if owner else Reply(401)
        if path == "/api/validate-yaml":
            header = yaml.safe_load(json.loads(request.body)["content"].split("---\n")[1])
            return _json({}) if isinstance(header, dict) else _json({"errors": [{"message": "no header"}]}, 400)
        routes = {
            rf"/datasets/{_REPOSITORY}/resolve/([^/]+)/(.+)": self._resolve,
            rf"/api/datasets/{_REPOSITORY}/tree/([^/]+)/?(.*)": self._tree,
            rf"/api/datasets/{_REPOSITORY}/paths-info/([^/]+)": self._paths,
            rf"/api/datasets/{_REPOSITORY}/preupload/([^/]+)": self._preupload,
            rf"/api/datasets/{_REPOSITORY}/commit/([^/]+)": self._commit,
            rf"/datasets/{_REPOSITORY}\.git/info/lfs/objects/batch()": self._batch,
            rf"/api/datasets/{_REPOSITORY}/xet-write-token/([^/]+)": self._xet_token,
            rf"/api/datasets/{_REPOSITORY}/commits/([^/]+)": self._history,
            rf"/api/datasets/{_REPOSITORY}/branch/()([^/]+)": self._branch,
            rf"/api/datasets/{_REPOSITORY}/revision/([^/]+)": self._info,
            rf"/api/datasets/{_REPOSITORY}()": self._info,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, path):
                name, revision, *rest = map(unquote, match.groups())
                repository = self.repositories.get(name)
                if repository is None or (not owner and (repository.private or request.method == "POST")):
                    return _error(404 if owner else 401, "RepoNotFound")
                branch = repository if revision in ("", "main") else repository.branches.get(revision)
                return _error(404, "RevisionNotFound") if branch is None else route(request, branch, *rest)
        return Reply(404)

    def _create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.repositories else 200
        self.repositories.setdefault(name, Repository(asked.get("visibility") == "private"))
        return _json({"url": f"{self.url}/datasets/{name}"}, status)

    def _info(self, request, repository):
        return _json({"id": "/".join(request.path.split("/")[3:5]), "private": repository.private})

    def _history(self, request, repository):
        ids = [f"{number:040x}" for number in range(len(repository.commits), 0, -1)] + [FIRST_COMMIT]
        commit = {"authors": [], "date": "2024-01-01T00:00:00.000Z", "title": "", "message": ""}
        return _json([commit | {"id": name} for name in ids])

    def _branch(self, request, repository, name):
        branch = Repository(repository.private)
        if json.loads(request.body).get("startingPoint") != FIRST_COMMIT:
            branch.files, branch.large = dict(repository.files), set(repository.large)
        repository.branches[name] = branch
        return _json({})

    def _xet_token(self, request, repository):
        url, expiry = self.storage.url, 1 << 32
        reply = _json({"casUrl": url, "exp": expiry, "accessToken": "xet"})
        reply.headers |= {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": expiry}
        return reply

    def _resolve(self, request, repository, path):
        if path not in repository.files:
            return _error(404, "EntryNotFound")
        if path not in repository.large:
            return _file(request, repository.files[path])
        return Reply(302, headers={"Location": self._signed(hashlib.sha256(repository.files[path]).hexdigest())})

    def _signed(self, name):
        return f"{self.storage.url}/{name}?Signature=secret-signature"

    def _entry(self, repository, path):
        data = repository.files[path]
        entry = {"type": "file", "path": path, "size": len(data)}
        entry["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
        if path in repository.large:
            entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return entry

    def _tree(self, request, repository, folder):
        paths = [path for path in repository.files if not folder or path.startswith(folder + "/")]
        return _json([self._entry(repository, path) for path in paths]) if paths else _error(404, "EntryNotFound")

    def _paths(self, request, repository):
        paths = parse_qs(request.body.decode())["paths"]
        return _json([self._entry(repository, path) for path in paths if path in repository.files])

    def _preupload(self, request, repository):
        def mode(file):
            return "lfs" if file["size"] > 10**7 or b"\0" in base64.b64decode(file["sample"]) else "regular"

        files = json.loads(request.body)["files"]
        return _json({"files": [{"path": f["path"], "uploadMode": mode(f), "shouldIgnore": False} for f in files]})

    def _batch(self, request, repository):
        objects = json.loads(request.body)["objects"]
        for item in objects:
            if item["oid"] not in self.storage.objects:
                item["actions"] = {"upload": {"href": self._signed(item["oid"])}}
        return _json({"transfer": "basic", "objects": objects})

    def _commit(self, request, repository):
        added = []
        for line in map(json.loads, request.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repository.files[value["path"]] = self.storage.objects[value["oid"]]
                repository.large.add(value["path"])
            elif kind == "deletedFile":
                del repository.files[value["path"]]
            added += [value["path"]] if kind in ("file", "lfsFile") else []
        repository.commits.append(added)
        name, number = request.path.split("/commit/")[0].removeprefix("/api"), f"{len(repository.commits):040x}"
        return _json({"commitUrl": f"{self.url}{name}/commit/{number}", "commitOid": number})

"""A stand-in for the W&B service, on loopback. It keeps what the real client sends it."""

import gzip
import json
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PROJECT = {"id": "p", "name": "defend", "entity": {"id": "e", "name": "me"}}
VIEWER = {"id": "u", "entity": "me", "username": "me", "teams": {"edges": []}}


@dataclass
class Run:
    facts: dict = field(default_factory=dict)
    lines: dict = field(default_factory=dict)  # of the history, by their place in it
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def history(self):
        return [json.loads(self.lines[place]) for place in sorted(self.lines)]

    @property
    def config(self):
        return {key: item["value"] for key, item in json.loads(self.facts["config"]).items()}

    def curve(self, axis, key):
        return [(row[axis], row[key]) for row in self.history if key in row]


class Handler(BaseHTTPRequestHandler):
    def body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received.append(body)
        return body

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_PUT(self):
        _, run, name = unquote(self.path).split("/", 2)
        body = self.body()
        if run == "artifact":
            time.sleep(self.server.artifact_seconds)
            self.server.artifact[name] = body
        else:
            self.server.runs[run].files[name] = body
        self.answer({})

    def do_POST(self):
        request = json.loads(self.body())
        if self.server.down:
            self.answer({}, 503)
        elif self.path.endswith("file_stream"):
            self.server.stream(self.server.runs[self.path.split("/")[-2]], request)
            self.answer({})
        else:
            self.answer(*self.server.graphql(request["query"], request.get("variables") or {}))

    def log_message(self, *_):
        pass


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.down = defaultdict(Run), set(), False
        self.received, self.views, self.artifact, self.artifact_seconds = [], [], {}, 0
        self.committed, self.has_history = False, threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def named(self, name):
        return [run for run in self.runs.values() if run.facts.get("displayName") == name]

    def stream(self, run, request):
        files = request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines |= dict(enumerate(history["content"], history["offset"]))
            self.has_history.set()
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        run.exit_code = request.get("exitcode", run.exit_code)

    def bucket(self, name):
        """What a run that resumes is told."""
        if name not in self.runs:
            return None
        run = self.runs[name]
        return {
            "id": name,
            "name": name,
            "config": run.facts.get("config", "{}"),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.lines),
            "historyTail": json.dumps([run.lines[place] for place in sorted(run.lines)[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": json.dumps({"t": 1}),
        }

    def upload(self, folder, name):
        return {"id": name, "name": name, "uploadUrl": f"{self.url}/{folder}/{name}"}

    def graphql(self, query, given):
        data = {"viewer": VIEWER, "serverInfo": {"features": []}}
        if "upsertBucket" in query:
            name = given.get("name") or given["id"]
            if name in self.deleted:
                message = f"run {name} was previously created and deleted; try a new run name"
                return {"errors": [{"message": message}]}, 410
            self.runs[name].facts |= {k: v for k, v in given.items() if v is not None}
            data["upsertBucket"] = {"bucket": {"id": name, "name": name, "project": PROJECT}}
        elif "createRunFiles" in query:
            files = [self.upload(given["run"], name) for name in given["files"]]
            data["createRunFiles"] = {"runID": given["run"], "uploadHeaders": [], "files": files}
        elif "createArtifactFiles" in query:
            files = [
                self.upload("artifact", file["name"]) for file in given["input"]["artifactFiles"]
            ]
            data["createArtifactFiles"] = {
                "files": {"edges": [{"node": f | {"artifact": {"id": "a"}}} for f in files]}
            }
        elif "ArtifactManifest(" in query:
            made = {"artifactManifest": {"id": "m", "file": self.upload("artifact", "manifest")}}
            data |= dict.fromkeys(["createArtifactManifest", "updateArtifactManifest"], made)
        elif "createArtifact(" in query:
            data["createArtifact"] = {"artifact": {"id": "a", "state": "PENDING"}}
        elif "commitArtifact" in query:
            self.committed = True
        elif "upsertView" in query:
            self.views.append(given)
            data["upsertView"] = {"view": {"id": "v", "name": given["name"]}, "inserted": True}
        else:
            data["model"] = PROJECT | {"bucket": self.bucket(given.get("name"))}
            data["project"] = PROJECT | {"internalId": "p", "artifact": None}
        return {"data": data}, 200

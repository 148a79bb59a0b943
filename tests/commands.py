"""Running the command line, and reading what it wrote."""

import json
import os
import subprocess
import sys

from typer.testing import CliRunner

from defend.cli import app


def python(*arguments, env=os.environ, **keywords):
    """In a process of its own, which does not share this one's W&B service."""
    command = [sys.executable, *map(str, arguments)]
    env = {name: value for name, value in env.items() if name != "WANDB_SERVICE"}
    return subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=env, **keywords
    )


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def results(folder):
    return json.loads((folder / "results.json").read_text())


class Logged:
    """An offline W&B run, read back from its files."""

    def __init__(self, folder, name=None):
        ending = (folder / f"wandb/{name}.id").read_text() if name else ""
        self.folders = sorted((folder / "wandb").glob(f"offline-run-*{ending}"))
        assert self.folders
        text = "".join(
            python("-m", "wandb", "leet", "inspect", "--json", path).stdout for path in self.folders
        )
        self.records = [json.loads(line) for line in text.splitlines()]
        self.history = [record["item"] for record in self.of("history")]
        updates = (record.get("update", {}) for record in self.of("summary"))
        self.summary = {key: value for update in updates for key, value in update.items()}

    def of(self, kind):
        return [record[kind] for record in self.records if kind in record]

    def curve(self, axis, key):
        return [(row[axis], row[key]) for row in self.history if key in row]

"""Opening and closing a command's W&B runs, whatever state the service is in."""

import os
import secrets
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import wandb

from defend.backends import ranks
from defend.errors import command_line
from defend.reporting.summary import without_folders
from defend.reporting.tracker import Tracker, harmless
from defend.storage.files import Record, write

_START_SECONDS, _FINISH_SECONDS, _WEIGHTS_SECONDS = 10, 20, 1800
# The client would otherwise send the host's name, paths, the command, packages and git state.
_PRIVATE: dict[str, Any] = {
    "host": "",
    "program": "defend",
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def project() -> str:
    return os.environ.get("WANDB_PROJECT", "defend")


def _take_agents_run() -> dict[str, Any] | None:
    """The run that a sweep agent expects. Left in place, every run would be logged into it."""
    settings = wandb.setup().settings
    if not settings.sweep_id:
        return None
    taken = {"sweep_id": settings.sweep_id, "run_id": settings.run_id or secrets.token_hex(6)}
    settings.sweep_id = settings.run_id = None
    return taken


def _run_files(out: Path) -> set[Path]:
    return set((out / "wandb").glob("*run-*/*.wandb"))


def _synced_mark(run_file: Path) -> Path:
    """What `wandb sync` leaves beside a run that it has sent, and looks for."""
    return run_file.with_suffix(".wandb.synced")


class Session:
    """The W&B runs of one command: online while that works, and otherwise offline, unasked.

    Under a sweep agent, a command with one run logs it as the sweep's point. With several, each
    has a run of its own, and the point gets their means.
    """

    def __init__(self, out: Path, upload: Collection[str], *, runs: int) -> None:
        self._out, self._upload, self._reachable, self._agents = out, upload, True, None
        with harmless("a sweep may lack this point"):
            self._agents = _take_agents_run() if ranks.rank() == 0 else None
        self.is_sweep_point = runs == 1 and ranks.from_first(bool, self._agents)

    def _init(self, name: str, config: Record, kind: str, **settings: Any) -> wandb.Run:
        recipe, variant, folder = config.get("recipe"), config["variant"], self._out.resolve()
        return wandb.init(
            project=project(),
            dir=folder,  # W&B's service process may have another working folder
            name=name,
            group=variant if recipe in (None, variant) else f"{recipe}/{variant}",
            job_type=kind,
            config=without_folders(config) | {"method": f"{folder.name}/{variant}"},
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                init_timeout=_START_SECONDS,
                finish_timeout=_WEIGHTS_SECONDS if "weights" in self._upload else _FINISH_SECONDS,
                finish_timeout_raises=True,
                **_PRIVATE | settings,
            ),
        )

    def _start(self, name: str, config: Record, kind: str, ids: list[Record]) -> wandb.Run:
        """With the first of `ids` that the service takes: it refuses that of a deleted run."""
        if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            return self._init(name, config, kind, **ids[0])
        for which in ids if self._reachable else ():
            before = _run_files(self._out)
            try:
                if not wandb.login(prompt=False, verify=False):
                    break
                return self._init(name, config, kind, **which)
            except wandb.Error as error:
                wandb.teardown()  # or the failed start would keep its hold on the id
                _take_agents_run()  # which has read the agent's variables again
                for empty in _run_files(self._out) - before:
                    _synced_mark(empty).touch()
                if which is ids[-1]:
                    self._reachable = False
                    warnings.warn(
                        f"W&B did not start, so logging is offline: {error}", stacklevel=1
                    )
        return self._init(name, config, kind, mode="offline", **ids[0])

    def _finish(self, run: wandb.Run, exit_code: int) -> None:
        file, online = Path(run.settings.sync_file), not (run.offline or run.disabled)
        try:
            run.finish(exit_code)
        except TimeoutError:
            self._reachable = False
            raise
        if online:
            _synced_mark(file).touch()

    @contextmanager
    def _opened(self, name: str, config: Record, kind: str, ids: list[Record]) -> Iterator[Any]:
        run, exit_code = None, 1
        if ranks.rank() == 0:
            with harmless("this run is not logged"):
                run = self._start(name, config, kind, ids)
        try:
            yield run
            exit_code = 0
        finally:
            if run:
                with harmless("its copy of this run may be incomplete"):
                    self._finish(run, exit_code)

    @contextmanager
    def run(self, name: str, config: Record, kind: str, *, resume: bool) -> Iterator[Tracker]:
        """With `resume`, the run that last had this name in this folder goes on."""
        id_file, earlier = self._out / "wandb" / f"{quote(name, errors='replace')}.id", None
        if self.is_sweep_point and self._agents:
            ids, self._agents, self.is_sweep_point = [self._agents], None, False
        else:
            with suppress(FileNotFoundError):
                earlier = id_file.read_text() if resume else None
            # A sync appends a log that may resume, even to the part of itself that has arrived.
            ids = [{"run_id": earlier, "resume": "allow"}] if earlier else []
            ids.append({"run_id": secrets.token_hex(6)})
        with self._opened(name, config, kind, ids) as run:
            is_new = run is not None and run.id != earlier
            if is_new:
                write(id_file, run.id)
            yield Tracker(run, is_new=is_new, upload=self._upload)

    def report_to_sweep(self, name: str, records: list[Record]) -> None:
        """Give a sweep's point the means of the command's runs, unless it was the only run."""
        if self._agents:
            with self._opened(name, {"variant": name}, "sweep", [self._agents]) as run:
                Tracker(run).log_means(records)


def sync_hint(out: Path) -> list[str]:
    """How to upload the folder's runs that the service does not have whole, if there are any."""
    if not (unsent := [file for file in _run_files(out) if not _synced_mark(file).exists()]):
        return []
    flag = ["--include-online"] * any(file.parent.name.startswith("run-") for file in unsent)
    command = command_line(["wandb", "sync", *flag, str(out / "wandb")])
    return [f"W&B lacks {len(unsent)} of this folder's logs. After `wandb login`, run: {command}"]


def logged_in_entity() -> str | None:
    """The user's default W&B entity, or None if they are not logged in."""
    if not wandb.login(prompt=False, verify=False):
        return None
    return wandb.Api(timeout=_START_SECONDS).default_entity

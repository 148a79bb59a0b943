"""Output folders: each belongs to one experiment, and to one process at a time."""

import glob
import hashlib
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from defend.backends import ranks
from defend.errors import DefendError, require
from defend.plugins import file_digest
from defend.storage import migrations
from defend.storage.files import read_header, read_json, write, write_json
from defend.storage.identity import UNRECORDED, Facts, Identity, digest
from defend.storage.layout import DEFAULT_ROOT, HISTORY, LOCK, MANIFEST, MODEL, RESULTS, WRITTEN

_LOCK_SECONDS = 0.5  # `in_use` holds the lock for a moment
Parts = Mapping[str, Identity]  # an experiment's jobs by label, or else one part


def _manifest(folder: Path) -> Facts:
    path = folder / MANIFEST
    return read_json(path, migrations.manifest) if path.exists() else {}


def _difference(manifest: Facts, parts: Parts) -> str | None:
    """Further parts may join an experiment, but none may change or leave."""
    for name in sorted(manifest.keys() - {WRITTEN}):
        if name not in parts:
            return f"it has {name}, which this one lacks"
        if difference := parts[name].difference(manifest[name]):
            return f"for {name}, {difference}"
    return None


def default_folder(name: str, parts: Parts) -> Path:
    """The same experiment always gets the same folder, and another never does."""
    stem = re.sub(r"[^\w.+-]", "_", name)
    for folder in sorted(DEFAULT_ROOT.glob(f"{glob.escape(stem)}-{'?' * 8}")):
        with suppress(DefendError, OSError):  # a damaged neighbour is not this experiment
            manifest = _manifest(folder)
            if manifest.keys() >= parts.keys() and not _difference(manifest, parts):
                return folder
    return DEFAULT_ROOT / f"{stem}-{digest({k: v.facts for k, v in parts.items()})[:8]}"


def _check_replaceable(folder: Path, names: Collection[str], written: Facts) -> None:
    paths = {name: folder / name for name in names if (folder / name).exists()}
    taken = [n for n, p in paths.items() if p.is_dir() or file_digest(p) not in written.get(n, ())]
    require(
        not taken,
        f"{folder} already holds {', '.join(taken)}, which defend did not write or which was "
        "changed since. Move that away, or choose another --out.",
    )


def _take(folder: Path, parts: Parts, files: Collection[str], held: ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(filelock.FileLock(folder / LOCK).acquire(_LOCK_SECONDS))
    except filelock.Timeout as error:
        raise DefendError(
            f"Another process is using {folder}. Wait, or choose another --out."
        ) from error
    manifest = _manifest(folder)
    difference = _difference(manifest, parts)
    require(
        not difference,
        f"{folder} holds another experiment: {difference}. Choose another --out, or leave "
        "that out to get a new folder.",
    )
    written = manifest.get(WRITTEN, {})
    if written == UNRECORDED:
        own = [name for name in files if (folder / name).is_file() and (folder / RESULTS).exists()]
        written = {name: [file_digest(folder / name)] for name in own}
    _check_replaceable(folder, [*files, *(parts.keys() - manifest.keys())], written)
    facts = {name: identity.facts for name, identity in parts.items()}
    write_json(folder / MANIFEST, facts | {WRITTEN: written})


@contextmanager
def claim(folder: Path, parts: Parts, files: Collection[str]) -> Iterator[None]:
    """Hold `folder` for this experiment, which will `publish` these files; or refuse at once."""
    with ExitStack() as held:
        ranks.from_first(_take, folder, parts, files, held)
        yield


def publish(folder: Path, files: Mapping[str, bytes | str]) -> None:
    """Write files into a claimed folder. Only files that were written this way are replaced."""
    manifest = _manifest(folder)
    written = manifest[WRITTEN]
    _check_replaceable(folder, files, written)
    contents = {n: c.encode() if isinstance(c, str) else c for n, c in files.items()}
    # The old and the new digest are both noted first, so a crash leaves no file unaccounted for.
    for name, content in contents.items():
        before = [file_digest(folder / name)] if (folder / name).exists() else []
        written[name] = [*before, hashlib.sha256(content).hexdigest()]
    write_json(folder / MANIFEST, manifest)
    for name, content in contents.items():
        write(folder / name, content)


def _copy_finished(run: Path, folder: Path) -> None:
    read_header(run / MODEL)
    read_json(run / HISTORY)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        Path(shutil.copytree(run, Path(scratch, run.name))).rename(folder / run.name)


def adopt_finished(folder: Path, parts: Parts) -> None:
    """Copy in each run that a neighbouring experiment has trained in just the same way."""
    wanted = {name for name in parts if not (folder / name).exists()}
    for other in sorted(folder.parent.iterdir()):
        manifest = {}
        with suppress(DefendError, OSError):  # a damaged neighbour has nothing to give
            manifest = _manifest(other) if wanted and other.is_dir() else {}
        for name in sorted(wanted & manifest.keys()):
            if digest(manifest[name]) == parts[name].key:
                with suppress(DefendError, OSError):  # nor has a damaged or unfinished run
                    _copy_finished(other / name, folder)
                    wanted.remove(name)

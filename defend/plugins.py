"""The user's own code: `file.py:name` or `module:name`. It runs only where the user names it."""

import ast
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from defend.errors import DefendError, require, unknown

TIMM = "timm:"
_LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).parent.resolve())
_searched: list[str] = []  # folders that were added to `sys.path`
_imported: dict[str, tuple[Path, str]] = {}  # the file and digest that each module was run from


def is_plugin(name: str) -> bool:
    """Whether `name` asks for code to be run. A Windows path does not."""
    place, _, attribute = name.rpartition(":")
    return bool(place) and not name.startswith(TIMM) and attribute.isidentifier()


def absolute(name: str) -> str:
    """A name in a file, spelt so that it means the same in any working folder."""
    place, _, attribute = name.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{attribute}" if place.endswith(".py") else name


@contextmanager
def users_code(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_own(f.filename)]
        where = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        raise DefendError(f"{what} failed{where}: {type(error).__name__}: {error}") from error


def is_own(file: str | Path | None) -> bool:
    """Whether a module's file is the user's, and not part of Python or an installed library."""
    if not file or not str(file).endswith(".py"):
        return False
    path = Path(file).resolve()
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not installed and not any(map(path.is_relative_to, _LIBRARIES))


def _search_in(folder: Path) -> None:
    """After the installed libraries, and before the folders of code that was named earlier."""
    for place in filter(sys.path.__contains__, _searched):
        sys.path.remove(place)
    places = dict.fromkeys([str(folder), *_searched])
    _searched[:] = [place for place in places if place not in sys.path]
    sys.path.extend(_searched)
    importlib.invalidate_caches()


def _specs(name: str) -> Iterator[ModuleSpec]:
    """The packages above a module and the module itself, found without running any of them."""
    top, *parts = name.split(".")
    spec = PathFinder.find_spec(top)
    with suppress(ImportError, ValueError):
        spec = spec or importlib.util.find_spec(top)  # an editable install
    while spec is not None:
        yield spec
        if not parts or spec.submodule_search_locations is None:
            return
        within, part = list(spec.submodule_search_locations), parts.pop(0)
        parent, spec = spec.name, PathFinder.find_spec(part, within)
        if spec is not None:
            spec.name = f"{parent}.{part}"


def _imports(file: Path, package: str) -> Iterator[str]:
    """Every module that a file may import, at its top or inside a function."""
    with suppress(SyntaxError, ValueError, ImportError):  # running the file reports these
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _files(place: str) -> dict[str, Path]:
    """The file of a module, and then the user's own files that it imports, by module name."""
    if place.endswith(".py"):
        require(Path(place).is_file(), f"There is no file {place}.")
        _search_in(Path(place).parent)
        found, waiting = {place.replace(".", "_"): Path(place)}, [*_imports(Path(place), "")]
    else:
        _search_in(Path.cwd())
        found, waiting = {}, [place]
    while waiting:
        for spec in _specs(waiting.pop()):
            named = spec.name == place and str(spec.origin).endswith(".py")
            if spec.name not in found and (named or is_own(spec.origin)):
                found[spec.name] = file = Path(str(spec.origin))
                waiting += _imports(file, spec.parent or "") if is_own(file) else []
    return dict(sorted(found.items(), key=lambda item: item[0] != place))


def file_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def digests(name: str) -> dict[str, str]:
    """Of the file that holds `name`, and of the user's own modules that it imports."""
    files = _files(absolute(name).rpartition(":")[0]) if is_plugin(name) else {}
    if not files:
        return {}
    (_, first), *others = files.items()
    imports = repr(sorted((module, file_digest(file)) for module, file in others))
    return {"code": file_digest(first), "imports": hashlib.sha256(imports.encode()).hexdigest()}


def _module(place: str) -> ModuleType:
    """Import as a script would, so that the file's neighbours can be imported too."""
    now = {module: (file, file_digest(file)) for module, file in _files(place).items()}
    # Code that was edited, or another folder's module of the same name, must not be reused.
    if any(_imported.get(module, source) != source for module, source in now.items()):
        for module in now:
            sys.modules.pop(module, None)
    _imported.update(now)
    if not place.endswith(".py"):
        with users_code(f"Importing {place}"):
            return importlib.import_module(place)
    key = place.replace(".", "_")
    if key not in sys.modules:
        spec = importlib.util.spec_from_file_location(key, place)
        assert spec is not None and spec.loader is not None
        sys.modules[key] = importlib.util.module_from_spec(spec)
        try:
            with users_code(f"Running {place}"):
                spec.loader.exec_module(sys.modules[key])
        except DefendError:
            del sys.modules[key]
            raise
    return sys.modules[key]


def resolve(name: str, kind: str) -> Any:
    """The object that `name` stands for. `kind` says in an error what was wanted."""
    place, _, attribute = absolute(name).rpartition(":")
    module = _module(place)
    if not hasattr(module, attribute):
        raise unknown(kind, attribute, (n for n in dir(module) if not n.startswith("_")))
    return getattr(module, attribute)


def given_or_named(value: Any, kind: str) -> Any:
    """A setting that Python gives as an object, and a recipe by its name."""
    return resolve(value, kind) if isinstance(value, str) else value


def digests_of(named: Mapping[str, str]) -> dict[str, str]:
    """For each role that the user's code fills, one digest of all that code."""
    found = {role: digests(name) for role, name in named.items()}
    return {
        role: hashlib.sha256(repr(own).encode()).hexdigest() for role, own in found.items() if own
    }

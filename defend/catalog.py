"""What ships with the package. Nothing here imports torch, so listing it is quick."""

from pathlib import Path


def _shipped(name: str, suffix: str) -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel has these folders inside the package, and a clone has them beside it.
    folder = package / name if (package / name).is_dir() else package.parent / name
    return {path.stem: path for path in sorted(folder.glob(f"*{suffix}"))}


def recipes() -> dict[str, Path]:
    return _shipped("recipes", ".toml")


def papers() -> dict[str, Path]:
    return _shipped("recipes/papers", ".toml")


def checkpoints() -> dict[str, Path]:
    return _shipped("checkpoints", ".safetensors")

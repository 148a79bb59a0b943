"""What ships with the package. Nothing here imports torch, so listing it is quick."""

from importlib import resources
from pathlib import Path


def _shipped(package: str, suffix: str, subfolder: str = "") -> dict[str, Path]:
    folder = Path(str(resources.files(package))) / subfolder
    return {path.stem: path for path in sorted(folder.glob(f"*{suffix}"))}


def recipes() -> dict[str, Path]:
    return _shipped("defend.recipes", ".toml")


def papers() -> dict[str, Path]:
    return _shipped("defend.recipes", ".toml", "papers")


def checkpoints() -> dict[str, Path]:
    return _shipped("defend.checkpoints", ".safetensors")

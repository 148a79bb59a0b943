"""The data sets that have a name."""

import os
import re
import socket
import tempfile
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor
lazy from torchvision import datasets

from defend.data import idx
from defend.data.reading import Raw
from defend.errors import DefendError

# Each name's class in torchvision, which is also its folder under the data root.
_IDX = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "kmnist": "KMNIST"}
NAMES = ("mnist-sample", *_IDX, "cifar10")
SYNTHETIC = re.compile(r"synthetic-([1-9]\d{0,3})")


def is_named(source: str | Path) -> bool:
    return isinstance(source, str) and bool(source in NAMES or SYNTHETIC.fullmatch(source))


def data_root() -> Path:
    root = os.environ.get("DEFEND_DATA") or platformdirs.user_cache_path("defend") / "data"
    return Path(root).expanduser()


def _download(name: str, kind: str, pattern: str, folder: Path, files: str) -> None:
    timeout = socket.getdefaulttimeout()
    try:
        socket.setdefaulttimeout(5)  # torchvision would wait for ever on a silent network
        folder.mkdir(parents=True, exist_ok=True)
        # Files appear under their real names only once they are whole.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            getattr(datasets, kind)(scratch, download=True)
            for file in Path(scratch).glob(pattern):
                file.replace(folder / file.name)
    except (OSError, RuntimeError) as error:
        raise DefendError(
            f"{name} is not in {folder}, and could not be downloaded there "
            f"({str(error).strip().splitlines()[-1]}). Put {files} in that folder, or set "
            "DEFEND_DATA to a torchvision root that has them. The built-in mnist-sample needs no "
            "download."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def idx_folder(name: str, split: str) -> Path:
    if name == "mnist-sample":
        return Path(__file__).parent / name
    folder = data_root() / _IDX[name] / "raw"
    if not idx.find(folder, split):
        files = " and ".join(idx.names(split)) + ", gzipped or not,"
        _download(name, _IDX[name], "*/raw/*-ubyte", folder, files)
    return folder


def cifar10(split: str) -> Raw:
    """torchvision unpickles these files only if they have the published checksums."""
    kind = datasets.CIFAR10
    try:
        data = kind(data_root(), train=split == "train")
    except RuntimeError:
        files = "the files of cifar-10-python.tar.gz"
        _download("cifar10", "CIFAR10", "*/*", data_root() / kind.base_folder, files)
        data = kind(data_root(), train=split == "train")
    return Raw(data.data, np.array(data.targets))


def synthetic(features: int, split: str) -> tuple[Tensor, Tensor]:
    """4,000 float64 points in two classes. Each feature tells them apart only a little."""
    generator = np.random.default_rng(0)
    y = np.arange(4000) % 2
    signal = 0.03 * np.outer(2 * y - 1, generator.choice([-1, 1], features))
    x = 0.5 + signal + generator.uniform(-0.4, 0.4, signal.shape)
    rows = slice(3200) if split == "train" else slice(3200, None)
    return torch.from_numpy(x[rows]), torch.from_numpy(y[rows])

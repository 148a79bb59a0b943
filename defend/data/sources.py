"""Data sets by name or path."""

import os
import socket
import tempfile
from pathlib import Path

import platformdirs
from torch import Tensor

from defend.data import idx
from defend.errors import DefendError, require, unknown

# Each name's class in torchvision, which is also its folder under the data root.
_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "kmnist": "KMNIST"}
NAMES = ("mnist-sample", *_TORCHVISION)


def data_root() -> Path:
    root = os.environ.get("DEFEND_DATA") or platformdirs.user_cache_path("defend") / "data"
    return Path(root).expanduser()


def _download(name: str, folder: Path, split: str) -> None:
    import torchvision  # slow to import, and needed only here

    timeout = socket.getdefaulttimeout()
    try:
        socket.setdefaulttimeout(5)  # torchvision would wait for ever on a silent network
        folder.mkdir(parents=True, exist_ok=True)
        # Files appear under their real names only once they are whole.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            getattr(torchvision.datasets, _TORCHVISION[name])(scratch, download=True)
            for file in Path(scratch).glob("*/raw/*-ubyte"):
                file.replace(folder / file.name)
    except (OSError, RuntimeError) as error:
        images, labels = idx.names(split)
        raise DefendError(
            f"{name} is not in {folder}, and could not be downloaded there "
            f"({str(error).strip().splitlines()[-1]}). Put {images} and {labels} in that folder, "
            "gzipped or not, or set DEFEND_DATA to a torchvision root that has them. "
            "The built-in mnist-sample needs no download."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def load_data(source: str | Path, split: str = "train") -> tuple[Tensor, Tensor]:
    """Images (N, 1, H, W) in [0, 1] and labels (N,), by name or from a folder of IDX files."""
    require(split in ("train", "test"), f"split is train or test, not {split!r}.")
    if source == "mnist-sample":
        folder = Path(__file__).parent / "mnist-sample"
    elif isinstance(source, str) and source in _TORCHVISION:
        folder = data_root() / _TORCHVISION[source] / "raw"
        if not idx.find(folder, split):
            _download(source, folder, split)
    else:
        folder = Path(source).expanduser()
        if not folder.exists() and folder.name == source:
            raise unknown("data set or folder", folder.name, NAMES)
    files = idx.find(folder, split)
    if files is None:
        raise DefendError(f"{folder} does not hold {' and '.join(idx.names(split))}.")
    return idx.read_pair(*files)

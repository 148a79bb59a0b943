"""Image files, and folders with one folder of them for each class."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from defend.data.arrays import Array, Raw, check_size
from defend.errors import DefendError, require, unreadable

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def visible(folder: Path) -> list[Path]:
    """Without what archivers, notebooks and file managers leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__")))


def read_image(path: Path, size: tuple[int, ...] | None = None) -> Array:
    """Bytes (H, W, 3), as a viewer shows them; scaled and centre-cropped to `size` (H, W)."""
    require(path.is_file(), f"There is no image at {path}.")
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError as error:
        raise DefendError(f"{path} claims too many pixels: {error}") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise unreadable(path, "an image") from error
    require(image.mode != "F", f"{path} holds floats. Save it with 8 or 16 bits a channel.")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if size is not None and image.size != size[::-1]:
        image = ImageOps.fit(image, (size[1], size[0]))
    return np.asarray(image)


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.stem)]


def listing(folder: Path) -> list[tuple[Path, str]]:
    """Each image and the name of its class, in the order of the file names."""
    found = [
        (path, group.name)
        for group in filter(Path.is_dir, visible(folder))
        for path in sorted(group.rglob("[!.]*"))
        if path.suffix.lower() in _SUFFIXES and not path.parent.name.startswith(".")
    ]
    require(
        found,
        f"{folder} holds no data: no IDX files, no train or test file, and no folder of images "
        "for each class.",
    )
    return sorted(found, key=lambda item: _natural_order(item[0]))


def read(folder: Path, size: tuple[int, ...] | None) -> Raw:
    paths, names = zip(*listing(folder), strict=True)
    first = read_image(paths[0], size)
    check_size(folder, (len(paths), *first.shape))
    x = np.empty((len(paths), 3, *first.shape[:2]), np.uint8)
    for i, path in enumerate(paths):
        image = read_image(path, size)
        require(
            image.shape == first.shape,
            f"{path} is {image.shape[0]}×{image.shape[1]}, but {paths[0]} is "
            f"{first.shape[0]}×{first.shape[1]}. Give a shape to scale them to: [3, 64, 64].",
        )
        x[i] = image.transpose(2, 0, 1)
    return x, np.array(names)

"""Image files, and folders with one folder of them for each class."""

import mimetypes
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from defend.data.arrays import check_size
from defend.data.reading import Array, Framing, Raw
from defend.errors import DefendError, require, unreadable

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
Size = tuple[int, ...]  # (H, W)


def visible(folder: Path) -> list[Path]:
    """Without what archivers, notebooks and file managers leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__")))


def _opened(path: Path) -> Image.Image:
    require(path.is_file(), f"There is no image at {path}.")
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError as error:
        raise DefendError(f"{path} claims too many pixels: {error}") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise unreadable(path, f"an image in one of the formats {', '.join(_FORMATS)}") from error
    require(image.mode != "F", f"{path} holds floats. Save it with 8 or 16 bits a channel.")
    return image


def _needs_16_bits(image: Image.Image) -> bool:
    """Programs often save levels from 0 to 255 in 16 or 32 bits, with no change of scale."""
    return image.mode.startswith("I") and int(np.asarray(image).max()) > 255


def _framed(image: Image.Image, size: Size, framing: Framing | None) -> Image.Image:
    height, width = size
    if framing is None:
        return ImageOps.fit(image, (width, height))
    # The arithmetic of torchvision's Resize and CenterCrop, which timm uses.
    across, down = int(width / framing.crop), int(height / framing.crop)
    if not framing.squash:
        across, down = (
            max(across, down * image.width // image.height),
            max(down, across * image.height // image.width),
        )
    left, top = round((across - width) / 2), round((down - height) / 2)
    scaled = image.resize((across, down), Image.Resampling[framing.interpolation.upper()])
    return scaled.crop((left, top, left + width, top + height))


def _pixels(image: Image.Image, deep: bool, size: Size | None, framing: Framing | None) -> Array:
    if image.mode.startswith("I"):
        levels = np.asarray(image) / (257 if deep else 1)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if size is not None and image.size != size[::-1]:
        image = _framed(image, size, framing)
    return np.asarray(image).transpose(2, 0, 1)


def read_image(path: Path, size: Size | None = None, framing: Framing | None = None) -> Array:
    """Bytes (3, H, W), as a viewer shows them; scaled and centre-cropped to `size`."""
    image = _opened(path)
    return _pixels(image, _needs_16_bits(image), size, framing)


def _is_picture(path: Path) -> bool:
    """By its name, so that one that cannot be read is an error; or else by its content."""
    if (mimetypes.guess_type(path.name)[0] or "").startswith("image/"):
        return True
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError, SyntaxError, ValueError:
        return False


def _under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # a link may lead back up
        for path in visible(folder):
            yield from (
                _under(path, (*above, real)) if path.is_dir() else filter(_is_picture, [path])
            )


def labelled(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each image, and the name of its class."""
    groups = filter(Path.is_dir, visible(folder))
    return ((path, group.name) for group in groups for path in _under(group))


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.stem)]


def listing(folder: Path) -> list[tuple[Path, str]]:
    """`labelled`, in the order of the file names."""
    found = sorted(labelled(folder), key=lambda item: _natural_order(item[0]))
    require(
        found,
        f"{folder} holds no data: no IDX files, no train or test file, and no folder of images "
        "for each class.",
    )
    return found


def read(folder: Path, size: Size | None, framing: Framing | None) -> Raw:
    paths, names = zip(*listing(folder), strict=True)
    if loose := [path.name for path in visible(folder) if path.is_file() and _is_picture(path)]:
        warnings.warn(
            f"{len(loose)} pictures in {folder} are left out, since they are in no class's "
            f"folder. The first is {loose[0]}.",
            stacklevel=1,
        )
    shape = read_image(paths[0], size, framing).shape
    check_size(folder, (len(paths), *shape))
    x, deep, done = np.empty((len(paths), *shape), np.uint8), False, 0
    while done < len(paths):
        image = _opened(paths[done])
        if not deep and _needs_16_bits(image):
            deep, done = True, 0  # so those before it were only dark: read them again
            continue
        pixels = _pixels(image, deep, size, framing)
        require(
            pixels.shape == shape,
            f"{paths[done]} is {pixels.shape[1]}×{pixels.shape[2]}, but {paths[0]} is "
            f"{shape[1]}×{shape[2]}. Give a shape to scale them to: [3, 64, 64].",
        )
        x[done], done = pixels, done + 1
    return Raw(x, np.array(names))

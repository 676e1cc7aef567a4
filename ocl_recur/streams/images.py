"""Finding and reading image files in a directory tree."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SPLIT_DIRECTORY_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}
HIDDEN_PREFIXES = (".", "__")  # dotfiles, and archive metadata such as `__MACOSX`
LIGHT_DRAWING_LEVEL = 204  # of 255: a lighter drawing would be nearly invisible on a white background
MIN_USED_RANGE_FRACTION = 0.25  # values that span less of their power-of-two range are stretched, as for temperatures
PixelRanges = dict[str, tuple[float, float]]
"""The values of black and white in images of over 8 bits: under `"I"` for integers, and under `"F"` for floats."""


def find_image_files(root: Path) -> list[Path]:
    """Return the sorted paths of the images in and below `root`, except hidden ones. Links are followed."""
    suffixes = {suffix for suffix, image_format in Image.registered_extensions().items() if image_format in Image.OPEN}
    paths = []
    for directory, names, file_names in os.walk(root, followlinks=True):
        ancestors = {path.resolve() for path in (Path(directory), *Path(directory).absolute().parents)}  # no cycles
        names[:] = [name for name in names if Path(directory, name).resolve() not in ancestors]
        names[:] = [name for name in names if not name.startswith(HIDDEN_PREFIXES)]
        paths += [Path(directory, name) for name in file_names if not name.startswith(HIDDEN_PREFIXES)]
    return sorted(path for path in paths if path.suffix.lower() in suffixes and path.is_file())


def find_labelled_images(root: Path) -> tuple[list[Path], bool]:
    """Return the image paths at `root/DOMAIN/CLASS/NAME` or `root/CLASS/NAME`, and whether there is a domain level."""
    entries = root.iterdir() if root.is_dir() else ()
    directories = [path for path in entries if path.is_dir() and not path.name.startswith(HIDDEN_PREFIXES)]
    if len(directories) > 1 and {directory.name.lower() for directory in directories} <= SPLIT_DIRECTORY_NAMES:
        example = max(directories, key=lambda directory: directory.name.lower().startswith("train"))
        raise ValueError(f"{root} contains data set splits, not domains or classes: specify one, such as {example}")
    paths = find_image_files(root)
    class_paths, domain_paths = ([path for path in paths if len(path.parts) == len(root.parts) + n] for n in (2, 3))
    if class_paths and domain_paths:
        example = min(class_paths, domain_paths, key=len)[0]
        raise ValueError(f"{root} has images both at CLASS/NAME and at DOMAIN/CLASS/NAME, such as {example}")
    if not (paths := class_paths or domain_paths):
        if len(directories) == 1:  # extracting an archive often adds one directory level
            return find_labelled_images(directories[0])
        raise ValueError(f"there are no images at {root / 'DOMAIN' / 'CLASS'} or {root / 'CLASS'}")
    return paths, bool(domain_paths)


def check_images(paths: Iterable[Path], pixel_ranges: PixelRanges) -> None:
    """Decode each image, so that a corrupt one raises `ValueError` now, and add the missing keys to `pixel_ranges`.

    Files seldom state how many of their bits they use. One range for all images preserves their relative brightness.
    """
    extrema = [_read_extrema(path.absolute(), path.stat().st_mtime_ns) for path in paths]
    for key in {key for key, _ in extrema if key} - pixel_ranges.keys():
        values = [value for image_key, pair in extrema if image_key == key for value in pair] or [0]
        low, high = min(values), max(values)
        black, white = (float(np.sign(end) * 2 ** np.ceil(np.log2(abs(end) or 1))) for end in (min(low, 0), high))
        is_narrow = high < 0 or 0 < high - low < MIN_USED_RANGE_FRACTION * (white - black)
        pixel_ranges[key] = (low, high) if is_narrow else (black, white)


@cache  # each method and seed opens the directory again
def _read_extrema(path: Path, modification_time: int) -> tuple[str, list[float]]:
    """Return the image's key in `PixelRanges` with its lowest and highest finite value, or `""` if it has 8 bits."""
    with _open_image(path) as image:
        image.draft(None, (1, 1))  # decodes a JPEG at an eighth of its size
        image.load()
        key = image.mode[0] if image.mode[0] in "IF" else ""
        values = np.ma.masked_invalid(np.asarray(image)).compressed() if key else np.empty(0)
    return key, [float(values.min()), float(values.max())] if len(values) else []


def read_image(path: Path, size: tuple[int, ...] | None, grayscale: bool, pixel_ranges: PixelRanges) -> np.ndarray:
    """Return values from 0 to 1, of shape (channels, height, width), resized to `size` = (height, width)."""
    with _open_image(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode[0] in "IF":  # `convert` would clip the values to 255
            levels = np.interp(np.nan_to_num(np.asarray(image), nan=-np.inf), pixel_ranges[image.mode[0]], (0, 256))
            image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            luminance, alpha = np.asarray((image := image.convert("RGBA")).convert("LA"), float).T
            is_light = (luminance * alpha).sum() > LIGHT_DRAWING_LEVEL * alpha.sum()
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)
        image = image.convert("L" if grayscale else "RGB")
    pixels = np.asarray(image.resize((size[1], size[0])) if size else image, np.float32)
    return np.atleast_3d(pixels).transpose(2, 0, 1) / 255


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image {path} cannot be read: {error}") from None

import numpy as np
import pytest
from PIL import Image

from ocl_recur.streams.images import check_images, find_image_files, read_image

MASK = np.eye(4, dtype=bool)


def read_saved_images(directory, suffix, *images):
    paths = [directory / f"{index}.{suffix}" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path)
    check_images(paths, pixel_ranges := {})
    return [read_image(path, None, True, pixel_ranges)[0] for path in paths]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_drawing_on_transparent_background_is_visible(tmp_path, mode, ink):
    image = Image.fromarray(np.dstack([np.full((4, 4), ink)] * 3 + [255 * MASK]).astype(np.uint8))
    (pixels,) = read_saved_images(tmp_path, "png", image.convert(mode))
    np.testing.assert_array_equal(pixels, MASK if ink else ~MASK)


@pytest.mark.parametrize(
    ("suffix", "dtype", "black", "white"),
    [
        *((suffix, "uint16", 0, white) for suffix in ("png", "pgm", "tif") for white in (4095, 65_535)),
        ("tif", "int32", 0, 2**31 - 1),
        ("tif", "int32", -1024, 1023),
        *(("tif", "float32", *ends) for ends in ((0, 1), (0, 255), (-1, 1), (0, 2**-10), (280, 300))),
    ],
)
def test_deep_images_share_one_range(tmp_path, suffix, dtype, black, white):
    images = (np.where(MASK, level, black).astype(dtype) for level in (white, (black + white) / 2))
    bright, dim = read_saved_images(tmp_path, suffix, *map(Image.fromarray, images))
    np.testing.assert_allclose([bright, dim], [MASK, MASK / 2], atol=0.01)


def test_truncated_jpeg_is_rejected_by_check(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"a\.jpg cannot be read"):
        check_images([path], {})


def test_links_are_followed_without_cycles(tmp_path):
    for name in ("root", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
    (tmp_path / "root/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "root")
    assert find_image_files(tmp_path / "root") == [tmp_path / "root/a.png", tmp_path / "root/link/a.png"]

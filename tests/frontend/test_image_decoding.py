"""Files as people save them give the pixels that a viewer shows."""

import base64
import struct
import zlib
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, features

from cypris.images.decoding import UnreadableError, file_of, read_file
from tests.support.image_files import saved

RED, BLUE, WHITE, BLACK = (255, 0, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    return image


def palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


def swapped_primaries():
    """A profile in which the first channel is blue, and the third red."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))


def long_note():
    (notes := PngImagePlugin.PngInfo()).add_text("history", "x" * 2**21, zip=True)
    return notes


PLAIN = halves("RGB", RED, BLUE)
GREY = (128, 128, 128)
FILES = {
    **{kind: (saved(PLAIN, kind), RED, BLUE) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")},
    **({"AVIF": (saved(PLAIN, "AVIF"), RED, BLUE)} if "avif" in features.get_supported_modules() else {}),
    "a phone's JPEG of two": (saved(PLAIN, "MPO", save_all=True, append_images=[PLAIN.rotate(180)]), RED, BLUE),
    "animation": (saved(PLAIN, "GIF", save_all=True, append_images=[PLAIN.rotate(180)]), RED, BLUE),
    "clear palette": (saved(palette(), transparency=1), RED, WHITE),
    "half clear palette": (saved(palette(), transparency=bytes([128, 255])), (255, 127, 127), BLUE),
    "clear GIF": (saved(palette(), "GIF", transparency=0), WHITE, BLUE),
    "clear colour": (saved(PLAIN, transparency=RED), WHITE, BLUE),
    "alpha": (saved(halves("RGBA", (0, 0, 0, 0), (0, 0, 0, 127))), WHITE, GREY),
    "alpha in WebP": (saved(halves("RGBA", (0, 0, 0, 0), (*BLUE, 255)), "WEBP", lossless=True), WHITE, BLUE),
    "grey": (saved(halves("L", 128, 0), "JPEG"), GREY, BLACK),
    "grey and alpha": (saved(halves("LA", (128, 255), (0, 0))), GREY, WHITE),
    "1 bit": (saved(halves("1", 1, 0)), WHITE, BLACK),
    "16 bits": (saved(halves("I;16", 32896, 200)), GREY, BLACK),
    "16 bits, one clear": (saved(halves("I;16", 32896, 200), transparency=200), GREY, WHITE),
    "32 bits": (saved(halves("I", 32896, 0), "TIFF"), GREY, BLACK),
    "floats": (saved(halves("F", 0.5, 1.0), "TIFF"), GREY, WHITE),
    "CMYK": (saved(halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 255)), "JPEG"), RED, BLACK),
    "profile": (saved(PLAIN, icc_profile=swapped_primaries()), BLUE, RED),
    "damaged profile": (saved(PLAIN, icc_profile=b"nonsense"), RED, BLUE),
    "long metadata": (saved(PLAIN, pnginfo=long_note()), RED, BLUE),
    "damaged EXIF": (saved(PLAIN, "JPEG", exif=b"Exif\0\0nonsense"), RED, BLUE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_it_looks(name):
    file, left, right = FILES[name]
    image = read_file(file)
    assert (image.mode, image.size) == ("RGB", (32, 16))
    np.testing.assert_allclose([image.getpixel((4, 8)), image.getpixel((27, 8))], [left, right], atol=6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(kind, orientation):
    stored = PLAIN.copy()
    stored.paste(WHITE, (0, 0, 16, 8))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    image, upright = read_file(saved(stored, kind, exif=stored.getexif())), ImageOps.exif_transpose(stored)
    assert image.size == upright.size
    assert np.abs(np.asarray(image, int) - np.asarray(upright)).mean() < 15


def test_data_urls_are_taken_as_clients_write_them():
    file = bytes(range(256))
    usual = base64.b64encode(file)
    for url in (
        b"data:image/jpeg;charset=utf-8;BASE64," + usual,
        b"data:;base64," + base64.encodebytes(file).replace(b"\n", b"\r\n"),
        b"data:application/octet-stream;base64," + base64.urlsafe_b64encode(file).rstrip(b"="),
        b"data:image/png;base64," + quote_from_bytes(usual).encode(),
        b"data:image/png," + quote_from_bytes(file).encode(),
    ):
        assert file_of(url) == file
    for content in (b"A", b"AAAA$AAA", "é".encode()):
        with pytest.raises(UnreadableError, match="not valid base64"):
            file_of(b"data:;base64," + content)


def claiming(width, height):
    file = saved(PLAIN)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (b"", "not an intact image"),
        (b"<svg/>", "PNG, JPEG"),
        (saved(PLAIN, "EPS"), "PNG, JPEG"),
        (saved(PLAIN)[:60], "cut short"),
        (saved(Image.effect_noise((64, 64), 50), "JPEG")[:900], "cut short"),
        (claiming(9000, 9000), "pixels: it is 9000 by 9000"),
        (claiming(12000, 12000), "pixels: it is 12000 by 12000"),
        (claiming(2**30, 2**30), "limit of 67108864 pixels"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(file, problem):
    with pytest.raises(UnreadableError, match=problem):
        read_file(file)

"""From a file, as people save them, to the RGB pixels that a viewer shows."""

import base64
import contextlib
import io
import warnings
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

MOST_PIXELS = 2**26
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow has dozens more, and one runs Ghostscript.

_TOO_LARGE = f"the image has more than the limit of {MOST_PIXELS} pixels"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableError(ValueError):
    """Its text is for the client, and quotes nothing of the file."""


def file_of(data_url: bytes) -> bytes:
    """The media type is not read, since clients guess it."""
    header, _, content = data_url.partition(b",")
    content = unquote_to_bytes(content) if b"%" in content else content
    if b"base64" not in header.lower():
        return content
    letters = content.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise UnreadableError("the image's data is not valid base64") from None


def read_file(file: bytes) -> Image.Image:
    """Of an animation or of several pages, the first."""
    Image.init()
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors' notes and profiles exceed its 1 MiB.
    formats = [name for name in FORMATS if name in Image.OPEN]
    with warnings.catch_warnings(action="ignore"):
        try:
            return as_seen(Image.open(io.BytesIO(file), formats=formats))
        except (UnreadableError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise UnreadableError(_TOO_LARGE) from None
        except Exception:  # Pillow's readers fail in many ways.
            raise UnreadableError(f"it is not an intact image in one of the formats {', '.join(formats)}") from None


def as_seen(image: Image.Image) -> Image.Image:
    """Upright, in sRGB, and on white. A file's pixels are counted before they are decoded."""
    if image.width * image.height > MOST_PIXELS:
        raise UnreadableError(f"{_TOO_LARGE}: it is {image.width} by {image.height}")
    if not image.width * image.height:
        raise UnreadableError("the image has no pixels")
    try:
        image.load()
    except (OSError, SyntaxError, EOFError):
        raise UnreadableError("the image's file is cut short or damaged") from None
    turn, profile = _turn_upright(image), image.info.get("icc_profile")
    colours, alpha = _split(_in_8_bits(image) if image.mode[0] in "IF" else image)
    seen = _in_srgb(colours, profile)
    if alpha:
        seen = Image.composite(seen, Image.new("RGB", seen.size, "white"), alpha)
    return seen if turn is None else seen.transpose(turn)


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # Viewers pass over damaged metadata.
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys. Integers of 32 bits and floats state no white, so the brightest suggests one."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(min=0)
    brightest = float(values.max())
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((each for each in whites if each >= brightest), brightest)
    grey = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray((values != clear).astype(np.uint8) * 255))
    return grey


def _split(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours, in a mode that a profile can describe, and the alpha channel."""
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode), None
    straight = image.convert("LA" if image.mode == "La" else "RGBA")
    return straight.convert(mode), straight.getchannel("A")


def _in_srgb(colours: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with contextlib.suppress(Exception):  # It is damaged, or is for another mode. Viewers then take it for sRGB.
            from PIL import ImageCms

            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            is_srgb = colours.mode == "RGB" and ImageCms.getProfileDescription(own).startswith("sRGB")
            if not is_srgb:
                colours = (
                    ImageCms.profileToProfile(colours, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or colours
                )
    return colours if colours.mode == "RGB" else colours.convert("RGB")

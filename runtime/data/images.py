"""Pictures as arrays: brightnesses for `real` data, and for labels and integers the numbers that the file holds."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fgc.base import files, limits
from fgc.base.arrays import AnyIntegers, Array
from fgc.base.errors import DataError, LimitError
from fgc.compiler.schema import Axis, Field
from fgc.runtime.data.cells import Place
from fgc.runtime.data.scalars import integer

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP")  # none of these makes Pillow run a program
_GREATEST = re.compile(rb"P[2356](?:(?:\s|#[^\n\r]*[\n\r])+([0-9]{1,9})){3}")  # in the header of a PGM or PPM file


class _Picture(NamedTuple):
    shades: AnyIntegers  # as it is shown: [h, w] or [h, w, 3], from 0 to 255 or 65535
    numbers: AnyIntegers | None  # as they are stored, where those differ: a palette's indices, or the samples of Netpbm
    kind: str  # "palette", "bits" for PBM, "lossy" or ""


def image_array(file: str, field: Field, missing: Collection[str] = ()) -> Array:
    """[h, w] or [h, w, 3], as the field is declared. Transparency is dropped."""
    if len(field.axes) not in (2, 3):
        raise DataError(f"is an image, but `{field.name}` is not declared as [h, w] or [h, w, 3]", file=file)
    (shades, numbers, kind), is_bool = _picture(file), isinstance(field.type, Axis) and field.type.is_bool
    coloured = kind == "palette" and len(field.axes) == 3 and field.axes[2].count != 1
    stored = shades if numbers is None or coloured or field.type == "real" else numbers
    if kind == "lossy" and not is_bool and field.role == "var":
        message = f"is compressed with loss, which changes the labels of `{field.name}` along every edge"
        Place(file).warn(message, "keep masks as .png")
    if kind == "bits" and is_bool:
        message = f"is PBM, in which 1 is black, so `{field.name}` is true where the picture is black"
        Place(file).warn(message, "in a .png file, white is true")
    if not is_bool:
        return _fitted(stored, field, file)
    shown = _fitted(shades if kind == "palette" else stored, field, file, any_colour=True)
    truth = shown > (shown.max(initial=0) / 2 if kind == "lossy" else 0)
    gaps = [number for number in map(integer, missing) if number is not None]
    return np.ma.array(truth, mask=np.isin(_fitted(stored, field, file, any_colour=True), gaps)) if gaps else truth


def _fitted(pixels: AnyIntegers, field: Field, file: str, *, any_colour: bool = False) -> AnyIntegers:
    """The pixels, with an axis for the colours if the field has one, and otherwise without."""
    if len(field.axes) == 3 and pixels.ndim == 2:
        return np.repeat(pixels[..., None], 1 if field.axes[2].count == 1 else 3, axis=2)
    if len(field.axes) == 3 or pixels.ndim == 2:
        return pixels
    if not any_colour and (pixels != pixels[..., :1]).any():
        hint = f"save it in grey, or declare `{field.name}[h, w, 3]`"
        raise Place(file).error(
            f"is in colour, but `{field.name}` has no axis for the colours",
            "save a mask with a palette, or with its labels as shades of grey" if field.role == "var" else hint,
        )
    return np.asarray(pixels.max(axis=2))


def _picture(file: str) -> _Picture:
    from PIL import Image, ImageOps, UnidentifiedImageError

    content = files.read_bytes(file)
    too_large = LimitError(f"{file} has more than {limits.PIXELS} pixels", hint="crop it, or save it as .npy")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > limits.PIXELS:
                raise too_large
            is_jpeg = image.format in ("JPEG", "MPO")  # a camera's further pictures are previews
            if not is_jpeg and getattr(image, "is_animated", False):
                raise Place(file).error("has several pages or frames", "save each as a file, or all as one .npy array")
            upright = ImageOps.exif_transpose(image)
            grey, deep = upright.mode in ("1", "L", "LA"), upright.mode[0] in "IF"  # deep: of more than eight bits
            shades = np.asarray(upright if deep else upright.convert("L" if grey else "RGB"))
            if upright.mode in ("P", "PA"):
                return _Picture(shades, np.asarray(upright.getchannel(0)), "palette")
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise DataError("is not an image", file=file) from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, OverflowError) as error:
        raise DataError(f"is a damaged image: {error}", file=file) from None
    if content.startswith((b"P1", b"P4")):
        return _Picture(shades, (shades == 0).astype(np.uint8), "bits")
    if match := _GREATEST.match(content):  # Pillow stretches the samples over its own range
        return _Picture(shades, np.rint(shades * (int(match[1]) / (65535 if deep else 255))).astype(np.int64), "")
    lossy_webp = image.format == "WEBP" and b"VP8 " in content and b"VP8L" not in content[:4096]
    return _Picture(shades, None, "lossy" * (is_jpeg or lossy_webp))

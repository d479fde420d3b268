"""Arrays from .npy, .npz and image files. A header is checked against the file and the limits before it is believed."""

from __future__ import annotations

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from fgc.base import files, limits
from fgc.base.arrays import Array
from fgc.base.errors import DataError, LimitError
from fgc.compiler.schema import Axis, Field

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".webp")
_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP")  # none of these makes Pillow run a program
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)


def npy_array(content: bytes, file: str) -> Array:
    """A read-only view of the content."""
    stream, npy = io.BytesIO(content), np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise DataError("is not a .npy array", file=file) from None
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        kind = "Python objects, which only a pickle can load" if dtype.hasobject else f"the type {dtype}"
        raise DataError(f"holds {kind}", hint="save an array of numbers or of strings", file=file)
    needed, held = math.prod(shape) * dtype.itemsize, len(content) - stream.tell()
    if needed > held or min(shape, default=0) < 0:
        raise DataError(f"is cut short: the shape {shape} needs {needed} bytes, and it holds {held}", file=file)
    if math.prod(filter(None, shape)) > max(held, limits.EMPTY_ROWS):
        raise LimitError(f"{file} holds no cells, but has the shape {shape}")
    try:
        flat = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
        if dtype.kind == "U" and flat.view(f"{dtype.str[0]}u4").max(initial=0) > 0x10FFFF:
            raise ValueError("a character is not Unicode")
        return flat.reshape(shape, order="F" if fortran else "C")
    except (ValueError, TypeError) as error:
        raise DataError(f"is not a .npy array: {error}", file=file) from None


class Archive(Mapping[str, Array]):
    """The arrays of a .npz file. Only those that are asked for are unpacked."""

    def __init__(self, file: str) -> None:
        self._file, content = file, files.read_bytes(file)
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(content))
        except _ZIP_ERRORS:
            raise DataError("is not a .npz archive", file=file) from None
        self._members = {info.filename[:-4]: info for info in self._zip.infolist() if info.filename.endswith(".npy")}
        if sum(info.file_size for info in self._members.values()) > max(limits.EXPANDED_BYTES, len(content)):
            raise files.too_large(file, "save it without compression")

    def __getitem__(self, name: str) -> Array:
        info, member = self._members[name], f"{self._file}, array `{name}`"
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError("is compressed in a way that numpy does not use", file=member)
        try:
            with self._zip.open(info) as stream:
                content = stream.read(info.file_size + 1)
        except _ZIP_ERRORS as error:
            raise DataError(f"is damaged: {error}", file=member) from None
        return npy_array(content, member)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def image_array(file: str, field: Field) -> Array:
    """[h, w] or [h, w, 3], as the field is declared. Transparency is dropped."""
    pixels, is_bool = _pixels(file), isinstance(field.type, Axis) and field.type.is_bool
    if len(field.axes) == 3 and pixels.ndim == 2:
        channels = field.axes[2].count
        pixels = np.repeat(pixels[..., None], 1 if channels == 1 else 3, axis=2)
    elif len(field.axes) == 2 and pixels.ndim == 3:
        if not is_bool and (pixels != pixels[..., :1]).any():
            raise DataError(
                f"is in colour, but `{field.name}` has no axis for the colours",
                hint=f"save it in grey, or declare `{field.name}[h, w, 3]`",
                file=file,
            )
        pixels = pixels.max(axis=2)
    elif len(field.axes) not in (2, 3):
        raise DataError(f"is an image, but `{field.name}` is not declared as [h, w] or [h, w, 3]", file=file)
    return pixels != 0 if is_bool else pixels


def _pixels(file: str) -> Array:
    from PIL import Image, ImageOps, UnidentifiedImageError

    content = files.read_bytes(file)
    too_large = LimitError(f"{file} has more than {limits.PIXELS} pixels", hint="crop it, or save it as .npy")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS) as image:
            if image.width * image.height > limits.PIXELS:
                raise too_large
            upright = ImageOps.exif_transpose(image)
            if upright.mode[0] not in "IF":  # those are the modes of more than eight bits
                upright = upright.convert("L" if upright.mode in ("1", "L", "LA") else "RGB")
            return np.asarray(upright)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise DataError("is not an image", file=file) from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, OverflowError) as error:
        raise DataError(f"is a damaged image: {error}", file=file) from None

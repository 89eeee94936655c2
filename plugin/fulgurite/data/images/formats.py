"""The image formats that are decoded, and why each of the others is not."""

import functools
import importlib
import importlib.util

from ..lfs import LFS_POINTER, is_lfs_pointer

DECODED_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".bmp", ".dib", ".gif"),
    *(".pgm", ".ppm", ".pbm", ".pnm", ".tif", ".tiff", ".jp2", ".j2k", ".jpx", ".qoi", ".tga"),
)
RAW_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2"),
    *(".pef", ".srw", ".x3f", ".3fr", ".iiq", ".rwl", ".erf", ".kdc", ".mrw", ".raw"),
)
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_OTHER_SUFFIXES = (
    *(".jxl", ".jxr", ".wdp", ".bpg", ".exr", ".hdr", ".pfm", ".pam", ".dcm", ".dicom", ".fits", ".svs"),
    *(".psd", ".xcf", ".svg", ".eps", ".emf", ".wmf", ".ico", ".icns", ".dds", ".pcx", ".sgi", ".ras"),
)
# These are listed as images too, so that each is named and counted when it cannot be read.
UNDECODED_SUFFIXES = (*RAW_SUFFIXES, *_HEIF_SUFFIXES, *_OTHER_SUFFIXES)
IMAGE_SUFFIXES = (*DECODED_SUFFIXES, *UNDECODED_SUFFIXES)

_CONVERT = "Save a JPEG or PNG of the same name beside it"
RAW_FILE = f"it is a camera's RAW file, which is not read. {_CONVERT}"
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")


@functools.cache
def pillow_formats() -> tuple[str, ...]:
    """The decoders to try. TGA has no signature, so it comes last."""
    formats: tuple[str, ...] = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "QOI")
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
        formats += ("HEIF",)
    return (*formats, "DIB", "TGA")


def unreadable_reason(start: bytes, suffix: str) -> str:
    """Say why no decoder knows a file, from its first bytes and its suffix in lower case."""
    if is_lfs_pointer(start):
        return LFS_POINTER
    is_heif = suffix in _HEIF_SUFFIXES or (start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS)
    if start and is_heif and "HEIF" not in pillow_formats():
        return "it is a HEIC photo. To read those, run: pip install pillow-heif"
    if start and suffix in RAW_SUFFIXES:
        return RAW_FILE
    if start and suffix in _OTHER_SUFFIXES:
        return f"{suffix} images are not read. {_CONVERT}"
    return "it is empty, or not an image"

import io
import struct

import numpy as np
import torch
from PIL import Image

from fulgurite.data.images.decode import decode_upright


def photo(height=40, width=56, seed=0):
    blotches = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="JPEG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def turned(orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(photo(), kind, exif=exif)


def claiming(height, width):
    """A small JPEG whose header says otherwise."""
    data = bytearray(saved(photo()))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    return bytes(data)


def by_pillow(file):
    return torch.from_numpy(np.array(decode_upright(io.BytesIO(file)))).permute(2, 0, 1)


def assert_as_pillow(images, files, tolerance=0.0):
    for index, (image, file) in enumerate(zip(images, files, strict=True)):
        wanted = by_pillow(file)
        assert (image.shape, image.dtype, image.stride(0)) == (wanted.shape, torch.uint8, 1), index
        assert (image.cpu().float() - wanted).abs().mean() <= tolerance, index


JPEG = saved(photo())
PLAIN = {
    "420": JPEG,
    "422": saved(photo(), subsampling=1),
    "444": saved(photo(), subsampling=0),
    "grey": saved(photo().convert("L")),
    "odd": saved(photo(67, 101)),
    "smallest": saved(photo(16, 17)),
    "own tables": saved(photo(), optimize=True),
    "restarts": saved(photo(), restart_marker_rows=1),
    "comment and profile": saved(photo(), comment=b"\xff\xd9", icc_profile=bytes(300)),
    "junk after": JPEG + b"junk" * 9,
    "two pictures": saved(photo(), "MPO", save_all=True, append_images=[photo(seed=1)]),
    "xmp": saved(photo(), xmp=b'<x tiff:Orientation="6"/>'),
    **{f"exif {tag}": turned(tag) for tag in range(10)},
}
UNUSUAL = {
    "progressive": saved(photo(), progressive=True),
    "cmyk": saved(photo().convert("CMYK")),
    "rgb": saved(photo(), keep_rgb=True),
    "rgb by its components' names": saved(photo(), keep_rgb=True).replace(b"Adobe", b"Other"),
    "16-bit tables": saved(photo(), qtables=[[300] * 64]),
    "no tables, as in a video": JPEG[: JPEG.index(b"\xff\xc4")] + JPEG[JPEG.index(b"\xff\xda") :],
    "tiny": saved(photo(1, 1)),
    "wide": saved(photo(16, 16400)),
    "turned png": turned(6, "PNG"),
    "alpha": saved(Image.merge("RGBA", [*photo().split(), photo(seed=1).convert("L")]), "PNG"),
    "webp": saved(photo(), "WEBP"),
}
# In turns, so that pixels lie between the JPEGs.
MIXED = [file for _, file in sorted([*enumerate(PLAIN.values()), *enumerate(UNUSUAL.values())])]
DAMAGED = {
    "empty": b"",
    "not an image": b"<html>",
    "truncated": JPEG[:-40],
    "more than 150,000,000 pixels": claiming(16000, 16000),
    "claims 12000×12000 pixels": claiming(12000, 12000),
}

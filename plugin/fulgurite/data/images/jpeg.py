"""Tell from a JPEG's markers whether every nvJPEG backend decodes it as Pillow does.

One progressive or CMYK file fails nvJPEG's whole call, and one coded in RGB comes out in wrong colours. So
only the plain kind passes: sequential, of 8 bits, in one scan, grey or YCbCr, with sound tables and an end.
"""

import functools
from typing import NamedTuple

_SIDES = range(16, 16384 + 1)  # the hardware's limit; libjpeg has other rules for the chroma of tiny images
_FRAMES, _HUFFMAN, _SCAN, _QUANTISATION, _RESTARTS = (0xC0, 0xC1), 0xC4, 0xDA, 0xDB, 0xDD
_EXIF_OR_XMP, _MORE_PICTURES, _ADOBE, _COMMENT = 0xE1, 0xE2, 0xEE, 0xFE
_START, _END = b"\xff\xd8", b"\xff\xd9"
_ORIENTATION = (b"\x01\x12", b"\x12\x01", b"Orientation")  # the tag in either byte order, and in XMP
_MAX_SEGMENTS = 256
# From the components' sampling factors to the blocks stored for 64 pixels: grey, 4:4:4, 4:2:2 and 4:2:0.
_BLOCKS = {b"\x11": 1, b"\x11\x11\x11": 3, b"\x21\x11\x11": 2, b"\x22\x11\x11": 1.5}
_DC_SYMBOLS = bytes(range(12))
_AC_SYMBOLS = bytes([0, 0xF0, *(16 * zeros + bits for zeros in range(16) for bits in range(1, 11))])


class PlainJpeg(NamedTuple):
    height: int  # as stored
    width: int
    length: int  # in bytes, less whatever follows the picture
    may_be_turned: bool  # its metadata may hold an orientation


def plain_jpeg(data: bytes) -> PlainJpeg | None:
    """Describe a plain JPEG, or give None for any other file."""
    if not data.startswith(_START):
        return None
    place, frame, may_be_turned, has_more = 2, b"", False, False
    huffman: set[int] = set()
    quantisation: set[int] = set()
    for _ in range(_MAX_SEGMENTS):
        if place + 4 > len(data) or data[place] != 0xFF:
            return None
        marker, start = data[place + 1], place + 4
        place += 2 + 256 * data[place + 2] + data[place + 3]
        if not start <= place <= len(data):
            return None
        body = data[start:place]
        if marker == _SCAN:
            break
        if marker == _HUFFMAN and (tables := _huffman_tables(body)):
            huffman.update(tables)
        elif marker == _QUANTISATION and len(body) % 65 == 0 and max(body[::65], default=4) < 4:
            quantisation.update(body[::65])
        elif marker in _FRAMES and body and not frame:
            frame = body
        elif marker == _EXIF_OR_XMP:
            may_be_turned = may_be_turned or any(tag in body for tag in _ORIENTATION)
        elif marker == _MORE_PICTURES:
            has_more = has_more or body.startswith(b"MPF")
        elif not _is_harmless(marker, body):
            return None
    else:
        return None

    if not (_is_plain_frame(frame, quantisation) and _is_whole_scan(body, frame, huffman)):
        return None
    height, width = 256 * frame[1] + frame[2], 256 * frame[3] + frame[4]
    end = len(data) - 2 if data.endswith(_END) and not has_more else data.find(_END, place)
    fewest_bytes = height * width / 64 * _BLOCKS[frame[7::3]] / 4  # a block takes two bits at least
    if height not in _SIDES or width not in _SIDES or end - place < fewest_bytes:
        return None
    return PlainJpeg(height, width, end + 2, may_be_turned)


def _is_harmless(marker: int, body: bytes) -> bool:
    if marker == _ADOBE and body.startswith(b"Adobe"):
        return body[11:12] == b"\x01"  # YCbCr
    return 0xE0 <= marker <= 0xEF or marker == _COMMENT or (marker == _RESTARTS and len(body) == 2)


def _is_plain_frame(frame: bytes, quantisation: set[int]) -> bool:
    """A frame has the bits, height, width and count, and then each component's name, sampling and table."""
    return (
        frame[7::3] in _BLOCKS
        and len(frame) == 6 + 3 * frame[5]
        and frame[0] == 8
        and frame[6::3] in (b"\x01", b"\x01\x02\x03")
        and quantisation.issuperset(frame[8::3])
    )


def _is_whole_scan(scan: bytes, frame: bytes, huffman: set[int]) -> bool:
    """A scan has a count, each component's name and pair of tables, and then which coefficients it holds."""
    return (
        len(scan) == 4 + 2 * frame[5]
        and scan[0] == frame[5]
        and scan[1:-3:2] == frame[6::3]
        and scan.endswith(b"\x00\x3f\x00")
        and all(pair < 0x20 and pair >> 4 in huffman and 0x10 + pair % 16 in huffman for pair in scan[2:-3:2])
    )


@functools.lru_cache(maxsize=64)  # most files have the standard's own tables
def _huffman_tables(body: bytes) -> tuple[int, ...]:
    """The names of a segment's tables, or none if one is unsound."""
    names = []
    while body:
        name, counts, total = body[0], body[1:17], sum(body[1:17])
        symbols, codes = body[17 : 17 + total], 0
        for count in counts:
            codes = 2 * codes + count
        if name not in (0, 1, 0x10, 0x11) or not 0 < total == len(set(symbols)) or codes >= 2**16:
            return ()
        if symbols.translate(None, _AC_SYMBOLS if name >> 4 else _DC_SYMBOLS):
            return ()
        names.append(name)
        body = body[17 + total :]
    return tuple(names)

"""RecordIO a word at a time, sharing no code with the product."""

import struct

MAGIC = bytes.fromhex("0a23d7ce")


def pgm(number):
    """A grey image of 1×4 pixels that spells ``number``."""
    return b"P5  4 1 255\n" + number.to_bytes(4, "big")


def payload(key, label, image=b""):
    if isinstance(label, list):
        return struct.pack(f"<IfQQ{len(label)}f", len(label), 0, key, 0, *label) + image
    return struct.pack("<IfQQ", 0, label, key, 0) + image


def framed(data):
    parts = [b""]
    for start in range(0, len(data), 4):
        if data[start : start + 4] == MAGIC:
            parts.append(b"")
        else:
            parts[-1] += data[start : start + 4]
    flags = [0] if len(parts) == 1 else [1] + [2] * (len(parts) - 2) + [3]
    return b"".join(
        MAGIC + struct.pack("<I", flag * 2**29 + len(part)) + part + b"\0" * (-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def write(rec, records):
    """``records`` are (key, label or labels, image), in the order of the file."""
    rec.parent.mkdir(parents=True, exist_ok=True)
    with rec.open("wb") as file, rec.with_suffix(".idx").open("w") as idx:
        for key, label, image in records:
            idx.write(f"{key}\t{file.tell()}\n")
            file.write(framed(payload(key, label, image)))
    return rec


def read(rec):
    """``{key: (labels, image)}`` of every record, through the ``.idx``."""
    data, records = rec.read_bytes(), {}
    for line in rec.with_suffix(".idx").read_text().splitlines():
        key, place = map(int, line.split("\t"))
        parts, flag = [], 1
        while flag in (1, 2):
            assert data[place : place + 4] == MAGIC
            flag, length = divmod(int.from_bytes(data[place + 4 : place + 8], "little"), 2**29)
            parts.append(data[place + 8 : place + 8 + length])
            place += 8 + (length + 3) // 4 * 4
        whole = MAGIC.join(parts)
        count, label = struct.unpack_from("<If", whole)
        records[key] = list(struct.unpack_from(f"<{count}f", whole, 24)) or [label], whole[24 + 4 * count :]
    return records


def im2rec(labels, image=pgm):
    return [(key, label, image(key)) for key, label in enumerate(labels)]


def insightface(labels, image=pgm, first=1):
    """As InsightFace's own tool orders them: the images, key 0, and a record for each run of a label."""
    starts = [first + i for i, label in enumerate(labels) if i == 0 or label != labels[i - 1]]
    end = first + len(labels)
    spans = zip(starts, [*starts[1:], end], strict=True)
    return [
        *((key, [label, 1], image(key)) for key, label in enumerate(labels, first)),
        (0, [end, end + len(starts)], b""),
        *((key, list(span), b"") for key, span in enumerate(spans, end)),
    ]


def images_in(records):
    """What a reader should find: (class name, image) in the order of the keys."""
    rows = sorted(record for record in records if record[2])
    return [(str(int(label[0] if isinstance(label, list) else label)), image) for _, label, image in rows]


def found_in(files):
    return [(files.class_names[label], files.encoded(index)) for index, label in enumerate(files.labels)]

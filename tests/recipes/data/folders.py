"""Makes image folders for the tests."""

from PIL import Image
from PIL.PngImagePlugin import PngInfo


def write_image(path, colour=(0, 0, 0)):
    path.parent.mkdir(parents=True, exist_ok=True)
    notes = PngInfo()
    notes.add_text("Title", ascii(path))  # so that two of one colour are no copies
    Image.new("RGB", (3, 5), colour).save(path, pnginfo=notes)
    return path


def write_people(folder, photos):
    """``photos`` gives each name's count. Red is the person's place in it, and green the photo's number."""
    for person, (name, count) in enumerate(photos.items()):
        for number in range(1, count + 1):
            write_image(folder / name / f"{name}_{number:04d}.png", (person, number, 0))
    return folder


def crowd(people, photos, prefix="p"):
    return {f"{prefix}{person:03d}": photos for person in range(people)}


def write_lfs_pointer(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 123456\n")
    return path

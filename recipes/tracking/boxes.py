"""Draw boxes, and their names, on an image."""

import colorsys
import functools
from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw, ImageFont

from .fonts import legible
from .overlays import Box

_NAME_LENGTH = 32

Colour = tuple[int, int, int]


def draw_outline(image: Image.Image, corners: Iterable[float], colour: Colour, width: int) -> None:
    """Draw one box, x1, y1, x2, y2 in continuous pixels. Every box in every plot is drawn here."""
    left, top, right, bottom = map(round, corners)  # Pillow's last row and column are inside the box
    inclusive = (left, top, max(left, right - 1), max(top, bottom - 1))
    ImageDraw.Draw(image).rectangle(inclusive, outline=colour, width=width)


def draw_boxes(image: Image.Image, boxes: Sequence[Box]) -> None:
    """Draw labelled boxes on ``image`` in each class's colour, the first box on top."""
    canvas, size = ImageDraw.Draw(image), max(11, max(image.size) // 60)
    for box in reversed(boxes):
        draw_outline(image, box.corners, class_colour(box.label), max(2, size // 6))
    for box in reversed(boxes):  # after all outlines, so that none strikes through a name
        name, font = _label_and_font(box.name, size)
        text = box._replace(name=name).caption
        width, height = font.getlength(text) + 4, size + 3
        left, top = max(0, min(box.corners[0], image.width - width)), max(0, box.corners[1] - height)
        canvas.rectangle((left, top, left + width, top + height), fill=class_colour(box.label))
        canvas.text((left + 2, top), text, fill="black", font=font)


def class_colour(label: int) -> Colour:
    """A colour that suits black text. Steps of the golden angle keep neighbouring labels apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + 0.382 * label) % 1, 0.65, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


@functools.lru_cache(maxsize=4096)
def _label_and_font(name: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Shorten a class's name, and find the one font that Pillow draws it in."""
    from matplotlib import font_manager

    (text,), style = legible([name], _NAME_LENGTH)
    file = font_manager.findfont(font_manager.FontProperties(family=style["family"][-1:]))
    return text, _font(str(file), size)


_font = functools.cache(ImageFont.truetype)

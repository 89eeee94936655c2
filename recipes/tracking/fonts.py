"""Users' names of classes and files, made fit to draw."""

from collections.abc import Sequence
from typing import Any

_FONT = "DejaVu Sans"  # comes with Matplotlib


def legible(texts: Sequence[str], length: int) -> tuple[list[str], dict[str, Any]]:
    """Shorten ``texts`` in the middle to ``length``, and find installed fonts for their characters.

    A character that no font has is spelt as its escape, since empty boxes would all look alike.

    Returns:
        The texts, and the Matplotlib text properties that draw them as they are, dollar signs included.
    """
    from matplotlib import font_manager

    characters = set("".join(texts))
    missing = {character for character in characters if character.isprintable() and not character.isascii()}
    families = [_FONT]
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != _FONT, font.name)):
        # The Last Resort font has a placeholder for every character.
        if missing and (font.style, font.weight) == ("normal", 400) and "Last" not in font.name:
            try:
                face = font_manager.get_font(font.fname)
            except (OSError, RuntimeError):  # removed since Matplotlib listed it
                continue
            if found := {character for character in missing if face.get_char_index(ord(character))}:
                missing -= found
                families.append(font.name)
    escapes = {ord(c): ascii(c)[1:-1] for c in characters if c in missing or not c.isprintable()}
    shortened = [_shorten(text.translate(escapes), length) for text in texts]
    return shortened, {"family": families, "parse_math": False, "usetex": False}


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: (length - 1) // 2]}…{text[-(length // 2) :]}"

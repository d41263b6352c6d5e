"""Fallback fonts for characters that Matplotlib's default font lacks, such as CJK."""

import sys
import warnings
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

CJK_FONT_INSTALL = "apt install fonts-wqy-microhei"


def apply_fallback_fonts(figure: Figure) -> Figure:
    """Add to each text in `figure` the installed font families that its characters need."""
    for axes in figure.axes:
        # Otherwise categories have no labels until they are drawn.
        axes.get_xticklabels()
        axes.get_yticklabels()
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    missing = frozenset(
        character
        for text in texts
        for character in _find_missing_characters(
            font_manager.findfont(text.get_fontproperties()), text.get_text()
        )
    )
    if missing:
        families, complete = find_font_families(missing)
        for text in texts:
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
        if not complete:
            _warn_missing_font()
            # Matplotlib would warn about each character, in each figure.
            warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does")
    return figure


@cache
def find_font_families(characters: frozenset[str]) -> tuple[list[str], bool]:
    """Return installed families that cover `characters`, and whether they cover them all."""
    # Matplotlib's font list is cached, and so misses a font that was installed later.
    fonts = []
    for path in font_manager.findSystemFonts():
        # Some cannot be loaded, such as colour emoji.
        with suppress(RuntimeError, OSError, ValueError):
            entry = font_manager.ttfFontProperty(FT2Font(path))
            fonts.append((entry, characters - _find_missing_characters(path, "".join(characters))))
    # Break ties by similarity to Matplotlib's default font.
    fonts.sort(key=lambda font: _rank_font(font[0]))
    families: list[str] = []
    while characters and fonts:
        entry, covered = max(fonts, key=lambda font: len(font[1] & characters))
        if not covered & characters:
            break
        font_manager.fontManager.addfont(entry.fname)
        families.append(entry.name)
        characters -= covered
    return families, not characters


def _rank_font(font: font_manager.FontEntry) -> tuple[bool, bool, bool, str]:
    return font.weight != 400, font.style != "normal", "Serif" in font.name, font.fname


def _find_missing_characters(font_path: str, text: str) -> set[str]:
    font = font_manager.get_font(font_path)
    return {
        character
        for character in text
        if character != "\n" and not font.get_char_index(ord(character))
    }


@cache
def _warn_missing_font() -> None:
    print(
        "Some letters are drawn as boxes, as no installed font has them. For Korean, Chinese and "
        f"Japanese, on Debian or Ubuntu: {CJK_FONT_INSTALL}",
        file=sys.stderr,
    )

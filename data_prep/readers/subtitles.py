"""SubRip (.srt) subtitles, which is how the Journal Digital transcripts are stored."""

import re

_CUE_HEADER = re.compile(r"^[ \t]*\d+[ \t\r]*\n[ \t]*[\d:,.]+ *--> *[\d:,.]+.*$", re.MULTILINE)
_STYLE = re.compile(r"</?(?:[ibu]|font\b[^<>]*)>|\{\\[^{}]*\}", re.IGNORECASE)


def spoken_text(subtitles: str) -> str:
    """What is said, as running text without cue numbers and times."""
    return " ".join(_STYLE.sub("", _CUE_HEADER.sub(" ", subtitles)).split())

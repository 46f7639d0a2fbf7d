"""Reading a large XML file one element at a time."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from data_prep.errors import BootcampError
from data_prep.inputs import decoded_pieces

MAX_DEPTH = 200


def elements(path: Path, name: str, encoding: str | None = None) -> Iterator[ElementTree.Element]:
    """Each element of that name, whole, with namespaces taken off. It is dropped after use."""
    parser: ElementTree.XMLPullParser = ElementTree.XMLPullParser(("start", "end"))
    ancestors: list[ElementTree.Element] = []
    try:
        for number, piece in enumerate(decoded_pieces(path, encoding)):
            parser.feed(piece if number else piece.lstrip())
            for event, element in parser.read_events():  # type: ignore[misc]
                assert isinstance(element, ElementTree.Element)
                if event == "start":
                    element.tag = element.tag.rpartition("}")[2]
                    ancestors.append(element)
                    if len(ancestors) > MAX_DEPTH:
                        raise ElementTree.ParseError(f"elements nest more than {MAX_DEPTH} deep")
                elif ancestors.pop().tag == name:
                    yield element
                    if ancestors:
                        ancestors[-1].remove(element)
        parser.close()
    except ElementTree.ParseError as error:
        raise BootcampError(
            f"{path}: cannot read this XML ({error}). If the file was cut short, download it "
            "again; otherwise mend that line."
        ) from None

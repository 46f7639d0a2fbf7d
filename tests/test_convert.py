import bz2

import pytest

from data_prep.convert import convert
from data_prep.errors import BootcampError
from data_prep.jsonl import read_records, read_texts
from labs.course.sprakbanken_sample import as_sprakbanken

TEXT = "Första raden.\nAndra raden.\n\n \nNytt stycke."


@pytest.fixture
def read(tmp_path):
    def run(content, name="in.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_texts(convert(tmp_path / name, tmp_path / "out.jsonl", **options).path))

    return run


def words(*tokens):
    return "<sentence>" + "".join(f"<w>{token}</w>" for token in tokens) + "</sentence>"


@pytest.mark.parametrize(
    "saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-16")]
)
def test_units_of_plain_text(read, saved):
    assert read(saved(TEXT)) == ["Första raden.", "Andra raden.", "Nytt stycke."]
    assert read(saved(TEXT), document="paragraph") == [
        "Första raden.\nAndra raden.",
        "Nytt stycke.",
    ]
    assert read(saved(TEXT), document="file") == [TEXT]
    assert read(saved("a\nb\n<|endoftext|>\nc<|endoftext|>d<|endoftext|>")) == ["a\nb", "c", "d"]


def test_spacing_is_restored_by_rule(read):
    first = words("Han", "sa", ":", "”", "Vänta", "(", "ett", "tag", ")", ".") + words(
        "Nu", "!", "”"
    )
    second = words("A", "&amp;", "B")
    xml = f"<corpus><text><paragraph>{first}</paragraph><p>{second}</p></text></corpus>"
    assert read(xml) == ["Han sa: ”Vänta (ett tag). Nu!”\nA & B"]


def test_recorded_spacing_and_metadata_are_kept(read, tmp_path):
    xml = r"""<corpus><text title="Å"><sentence><token pos=">" _tail="\s">Kl</token><token>9</token>
        <token _tail='\s'>:30</token><token _tail="\n\n">!</token>
        <token>Slut</token></sentence></text></corpus>"""
    assert read(xml) == ["Kl 9:30 !\n\nSlut"]
    assert next(read_records(tmp_path / "out.jsonl"))["metadata"] == {"title": "Å"}


def test_xml_streams_across_chunks_in_any_encoding(read, texts):
    xml = as_sprakbanken(texts * 8).replace("<w>", '<w lemma="|x|" lemma="|x|">')
    assert len(xml) > 2 * 2**20
    assert read(bz2.compress(xml.encode(), 1), "in.xml.bz2") == texts * 8
    declared = '\n<?xml version="1.0" encoding="ISO-8859-1"?>\n' + as_sprakbanken(texts[:3])
    assert read(declared.encode("latin-1")) == read(declared.encode("utf-16")) == texts[:3]


def test_real_samples(shared, tmp_path):
    def texts(name):
        return list(read_texts(convert(shared / "formats" / name, tmp_path / "out").path))

    assert texts("sprakbanken-sentence_token.xml") == ["Ord, ord, ord. Här kommer några fler ord."]
    assert texts("sprakbanken-sentence_w.xml") == ["En exempelmening till nättjänsten"]
    assert texts("sprakbanken-w_no_sentence.xml") == ["Gunilla går till kvarterskrogen."]
    assert texts("sprakbanken-w_duplicate_attribute_malformed.xml")[0].startswith(
        "lemurhelvete bildrulle"
    )
    assert [text[:9] for text in texts("tinystories_sample.txt")][:2] == ["Once upon"] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ett\nräv".encode("latin-1"), "line 2.*--encoding latin-1"),
        ("a.txt", b"\x00\x01binary", "binary file"),
        ("a.txt", " \n\n", "holds no text"),
        ("a.pdf", "%PDF", "is a PDF"),
        ("a.xml", f"<corpus>\n<text>{words('a')}</text>\n<text><w>b", "line 3.*cut short"),
        ("a.xml", "<feed><entry>a</entry></feed>", "no <w> or <token>"),
        ("a.xml", '<!DOCTYPE c [<!ENTITY a "b">]><c><w>&a;</w></c>', "its own entities"),
        ("a.xml", "<a>" * 500, "nest more than"),
    ],
)
def test_bad_input_leaves_the_old_output(read, tmp_path, name, content, message):
    read("kept")
    with pytest.raises(BootcampError, match=message):
        read(content, name)
    assert list(read_texts(tmp_path / "out.jsonl")) == ["kept"]


def test_the_command(cli, tmp_path):
    source = tmp_path / "a.txt"
    source.write_text(TEXT)
    assert (
        cli("convert", "--input", source, "--output", tmp_path / "o", "--json").json["documents"]
        == 3
    )
    assert "also an input" in cli("convert", "--input", source, "--output", source).refusal
    assert (
        "no such file"
        in cli("convert", "--input", tmp_path / "b", "--output", tmp_path / "o").refusal
    )
    assert source.read_text() == TEXT

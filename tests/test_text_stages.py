"""clean, sentences, dedup and overlap."""

import json
import random
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep import minhash
from data_prep.clean import clean, normalise
from data_prep.dedup import dedup, overlap
from data_prep.errors import BootcampError
from data_prep.jsonl import read_texts
from data_prep.sentences import split_sentences
from labs.course import materials
from labs.system.paths import PACKAGE_ROOT

sys.path.append(str(PACKAGE_ROOT / "benchmarks"))
PROSE = (
    "Kungen kom till staden på morgonen och hälsades av många människor som hade väntat länge vid "
    "den nya järnvägsstationen nere vid hamnen."
)


def test_each_rule_drops_its_kind_and_gives_examples(tmp_path, write_jsonl, cli):
    words = PROSE.split()
    bad = {
        "min_words": "För kort.",
        "garbled": PROSE.encode().decode("latin-1"),
        "few_letters": " ".join(f"{n}00 kr" for n in range(20)),
        "word_length": " ".join(PROSE.replace(" ", "")),
        "repeated_lines": f"{PROSE}\n" * 3,
        "repeated_phrases": f"{PROSE} " * 3,
        "list": "\n".join(words),
        "language": "The king came to the town in the morning and was greeted by many people "
        "who had waited for a long time there.",
    }
    source = write_jsonl(
        tmp_path / "in", [*bad.values(), unicodedata.normalize("NFD", PROSE) + "\u200b\r\n"]
    )
    result = cli(
        "clean", "--input", source, "--output", tmp_path / "out", "--lang", "sv", "--json"
    ).json
    assert list(read_texts(tmp_path / "out")) == [PROSE]
    assert (result["documents"], result["normalised"]) == (1, 1)
    assert {name: each["examples"] for name, each in result["dropped"].items()} == {
        name: [normalise(text)[:120]] for name, text in bad.items()
    }
    assert clean(source, tmp_path / "out", skip_rules=["list"]).documents == 3
    with pytest.raises(BootcampError, match="Every document was dropped"):
        clean(source, tmp_path / "out", lang="fi")


def test_windows_punctuation_read_as_latin_1_is_restored():
    assert normalise("It\x92s 1990\x961995") == "It’s 1990–1995"


@pytest.mark.parametrize("language", ["EN", "SV"])
def test_real_prose_survives_cleaning(tmp_path, write_jsonl, language):
    texts = materials.documents(language)[0][:100]
    assert (
        clean(
            write_jsonl(tmp_path / "in", texts), tmp_path / "out", lang=language.lower()
        ).documents
        >= 93
    )


@given(
    st.lists(
        st.text() | st.sampled_from([". ", "!” ", "\n", "\n\n", "t.ex. ", "Å", " – ", ": ", " "])
    ).map("".join),
    st.sampled_from(["sv", "en"]),
)
def test_no_character_is_ever_lost(text, lang):
    sentences = split_sentences(text, lang)
    assert "".join(sentences) == text
    assert all(sentences)


@pytest.mark.parametrize(
    ("lang", "marked"),
    [  # model-labelled
        (
            "sv",
            "Vi såg bl.a. Kalmar, t. ex. Slottet, m.m.| Sedan for vi kl. 9 den 3 jan. 1936.| Slut",
        ),
        ("sv", "”Kom hit!” sade hon.| ”Varför det?”| Han teg…| – Svara! – ropade hon.| – Nej."),
        (
            "sv",
            "Enligt A. I. Rabin och dr. Ek steg priset med 3,5 proc. i fjol.| Vi gick över en å.| "
            "Där låg ön.",
        ),
        ("sv", "1. Läs texten.| 2. Svara på frågan."),
        (
            "sv",
            "Första kapitlet|\nDet var natt i den lilla staden vid havet och alla sov utom\nAnna, "
            "som läste.|\n\nslut",
        ),
        (
            "en",
            "Mr. Smith met Dr. J. K. Lee in the U.S. Senate at 3 p.m. on Jan. 5.| It rained in the "
            "U.S.| We left.",
        ),
        ("en", '"Stop!" she said.| (He did.)| See fig. 2, e.g. Table 1.'),
    ],
)
def test_boundaries(lang, marked):
    assert split_sentences(marked.replace("|", ""), lang) == marked.split("|")


def test_talbanken(shared):
    from sentences import paragraphs, score

    gold = list(paragraphs(shared / "sentences" / "sv_talbanken-ud-test.conllu.xz"))
    assert score(split_sentences, gold)[2] > 0.960  # Punkt: docs/benchmarks.md


def test_the_sentences_command_and_reading_its_output_back(cli, corpus, texts, tmp_path):
    result = cli(
        "sentences", "--input", corpus, "--output", tmp_path / "out", "--lang", "sv", "--json"
    ).json
    assert (result["documents"], result["sentences"]) == (200, "".join(texts).count("."))
    assert list(read_texts(tmp_path / "out")) == texts
    assert (
        "Use sv or en"
        in cli("sentences", "--input", corpus, "--output", tmp_path / "out", "--lang", "fi").refusal
    )


def invented(chance, words):
    return [f"w{chance.randrange(10**6)}" for _ in range(words)]


def true_similarity(a, b):
    first, second = ({tuple(words[n : n + 5]) for n in range(len(words) - 4)} for words in (a, b))
    return len(first & second) / len(first | second)


@pytest.mark.parametrize(
    "template_words", [0, 230], ids=["unlike pages", "pages from one template"]
)
def test_planted_pairs_are_found_and_no_others_in_linear_work(
    tmp_path, write_jsonl, monkeypatch, template_words
):
    chance = random.Random(0)
    template = invented(chance, template_words)
    originals = [template + invented(chance, 300 - template_words) for _ in range(2000)]
    copies = [list(words) for words in originals]
    for words in copies:
        for place in chance.sample(range(300), chance.randint(0, 12)):
            words[place] = invented(chance, 1)[0]
    documents, comparisons, exact = originals + copies, [], minhash.jaccard
    monkeypatch.setattr(minhash, "jaccard", lambda a, b: comparisons.append(0) or exact(a, b))
    done = dedup(write_jsonl(tmp_path / "in", map(" ".join, documents)), tmp_path / "out")
    assert all(true_similarity(documents[a], documents[b]) >= 0.8 for a, b, _ in done.pairs)
    removed = {pair[0] for pair in done.pairs}
    close = [
        2000 + n in removed for n in range(2000) if true_similarity(originals[n], copies[n]) >= 0.85
    ]
    assert sum(close) >= 0.99 * len(close) > 500
    assert len(comparisons) <= 6 * len(documents)


def test_dedup_keeps_the_first_as_it_was_written(cli, tmp_path):
    lines = [
        b'{ "text":"Hej, du!", "id": 123456789012345678901234567890 }',
        b'{"text": "hej du"}',
        b'{"text": "Hej, du!"}',
        b'{"text": "!!"}',
        b'{"text": "??"}',
    ]
    (tmp_path / "in").write_bytes(b"\r\n".join(lines))
    words = ["dedup", "--input", tmp_path / "in", "--output", tmp_path / "out", "--json"]
    assert cli(*words, "--exact", "--workers", 1).json["removed"] == 1
    result = cli(*words, "--workers", 2, "--pairs", tmp_path / "pairs").json
    assert (result["kept"], result["removed"]) == (3, 2)
    assert (tmp_path / "out").read_bytes().splitlines() == [lines[0], *lines[3:]]
    assert json.loads((tmp_path / "pairs").read_text().splitlines()[1]) == {
        "removed": 2,
        "kept": 0,
        "similarity": 1,
    }
    assert "out of range" in cli(*words, "--threshold", 80).refusal
    assert "would replace" in cli(*words, "--pairs", tmp_path / "out").refusal
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "pairs"]


def test_overlap_finds_a_document_quoted_inside_a_longer_one(tmp_path, write_jsonl):
    chance = random.Random(0)
    leak, safe, filler = (" ".join(invented(chance, words)) for words in (50, 50, 2000))
    train = write_jsonl(tmp_path / "train", [f"{filler} {leak.upper()}"])
    found = overlap(train, write_jsonl(tmp_path / "valid", [safe, leak]), tmp_path / "out")
    assert (found.leaks, found.share) == ([(1, 1.0)], 0.5)
    assert list(read_texts(tmp_path / "out")) == [safe]

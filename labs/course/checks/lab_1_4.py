"""Checks for lab 1-4."""

from collections.abc import Callable
from typing import Any

from tokenizers.models import BPE

from data_prep.tokenizer import Tokenizer, byte_symbols, split_words
from labs.course.checks.compare import expect
from labs.course.materials import fetch
from labs.spec.model import padded_vocab_size


def apply_merges(answer: Callable[..., Any]) -> None:
    order = "The pair with the lowest rank goes first, wherever it stands."
    again = "Go on until no pair is a merge: one merge can make the next possible."
    cases = [
        ("abc", ["b c", "a b"], "a bc", {order: ["ab", "c"]}),
        (
            "abcd",
            ["a b", "c d", "ab cd"],
            "abcd",
            {again: ["ab", "c", "d"], f"{again} ": ["ab", "cd"]},
        ),
        ("aaa", ["a a"], "aa a", {"Of two equal pairs, take the leftmost.": ["a", "aa"]}),
        ("abab", ["a b"], "ab ab", {}),
        ("xyz", ["a b"], "x y z", {}),
        ("x", ["a b"], "x", {}),
    ]
    for word, merges, wanted, mistakes in cases:
        ranks = {tuple(merge.split()): rank for rank, merge in enumerate(merges)}
        expect(f"For {word!r} with ranks {ranks}", answer(word, ranks), wanted.split(), mistakes)


def encode(answer: Callable[..., Any]) -> None:
    gpt2 = Tokenizer.load(fetch("gpt2").path)
    ranks = {pair: rank for rank, pair in enumerate(gpt2.merges)}
    model = BPE(gpt2.vocab, gpt2.merges)

    def merged(word: bytes) -> list[int]:
        return [token.id for token in model.tokenize("".join(byte_symbols()[b] for b in word))]

    for text in ("Hello world", " Hello world", "Åre är här.", "We'd  go!\n\nIt's 'tis", ""):
        mistakes = {
            "You put a space in front of the text. GPT-2 does not.": gpt2.encode(" " + text),
            "You dropped a space. It is part of the token after it.": gpt2.encode(text.strip()),
            "Merges must not cross words: use split_words first.": merged(text.encode()),
            "Those are the tokens. Look up their ids in `vocab`.": gpt2.pieces(text),
        }
        if not text.isascii():
            words = [merged(word.encode("latin-1")) for word in split_words(text)]
            one_byte = [token for word in words for token in word]
            mistakes["Å is two bytes in UTF-8: look up the symbols of word.encode()."] = one_byte
        expect(f"For {text!r}", answer(text, gpt2.vocab, ranks), gpt2.encode(text), mistakes)


def padded(answer: Callable[..., Any]) -> None:
    for size, tp in [(50_257, 1), (50_257, 2), (32_000, 2), (32_000, 4), (1, 8)]:
        wanted = padded_vocab_size(size, tp)
        mistakes = {
            "Each rank's share must be a multiple of 128, so the whole of "
            "128 × tp.": padded_vocab_size(size),
            "You rounded down, which would lose tokens.": wanted - 128 * tp,
            "This size is a multiple already, and needs no padding.": wanted + 128 * tp,
            "That is one rank's share. Return the whole table.": wanted // tp,
        }
        expect(f"For {size} tokens at TP {tp}", answer(size, tp), wanted, mistakes)

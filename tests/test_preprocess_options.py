"""The other tokenizer types, sentences, hooks and `merge`."""

from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from data_prep.errors import BootcampError
from data_prep.indexed import Dataset
from data_prep.merge import merge
from data_prep.preprocess import preprocess
from data_prep.tokenizer import Tokenizer
from labs.course import materials
from labs.train import generate, train


def files(prefix):
    return [Path(f"{prefix}{suffix}").read_bytes() for suffix in (".bin", ".idx", ".meta.json")]


def sequences(prefix):
    data = Dataset(prefix)
    return [data.sequence_range(n, n + 1).tolist() for n in range(len(data.lengths))]


def test_a_t5_command_line_gives_the_ids_of_berts_tokenizer(cli, tmp_path, write_jsonl):
    import transformers

    vocab = materials.fetch("bert").path / "vocab.txt"
    source = write_jsonl(tmp_path / "in", ["Mr. Åberg is unaffable. He left!", "\u200b", "One."])
    flags = (
        "--dataset-impl mmap --tokenizer-type BertWordPieceLowerCase --split-sentences --workers 8"
    )
    result = cli(
        "preprocess",
        "--input",
        source,
        "--output-prefix",
        tmp_path / "t5",
        "--vocab",
        vocab,
        *flags.split(),
        "--json",
    ).json
    reference = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    wanted = reference(
        ["Mr. Åberg is unaffable.", "He left!", "One."], add_special_tokens=False
    ).input_ids
    assert result["prefixes"] == [str(tmp_path / "t5_text_sentence")]
    assert sequences(tmp_path / "t5") == wanted
    assert Dataset(tmp_path / "t5").document_index.tolist() == [0, 2, 3]

    words = [
        "preprocess",
        "--input",
        source,
        "--output-prefix",
        tmp_path / "x",
        "--vocab-file",
        vocab,
    ]
    assert (
        cli(*words, "--tokenizer-type", "BertWordPieceCase", "--vocab-extra-ids", 100).status == 0
    )
    assert sequences(tmp_path / "x")[0][0] == reference.unk_token_id  # "Mr" has a capital
    assert Dataset(tmp_path / "x").vocabulary[0] == 30_522 + 2 + 100
    assert "--append-eod needs" in cli(*words, "--append-eod").refusal


def test_sentencepiece_from_preprocess_to_generate(cli, tmp_path, corpus, texts, tiny):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=tmp_path / "sp",
        vocab_size=80,
        model_type="bpe",
        minloglevel=2,
    )
    model = tmp_path / "sp.model"
    flags = [
        "--tokenizer-type",
        "SentencePieceTokenizer",
        "--tokenizer-model",
        model,
        "--append-eod",
    ]
    assert (
        cli("preprocess", "--input", corpus, "--output-prefix", tmp_path / "x", *flags).status == 0
    )
    reference = sentencepiece.SentencePieceProcessor(str(model))
    assert sequences(tmp_path / "x") == reference.encode(texts, add_eos=True)
    result = train(
        tiny.replace(data_path=tmp_path / "x", tokenizer_model=model, save=tmp_path / "run")
    )
    assert result.val_bits_per_byte is None
    assert generate(tmp_path / "run", "Kungen", max_new_tokens=2)[0].startswith("Kungen")


def test_a_tokenizers_own_start_token_is_included_as_megatron_does(
    tmp_path, corpus, tokenizer, texts
):
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 300)]
    )
    for include in (True, False):
        done = preprocess(
            corpus, tmp_path / "x", Tokenizer(backend.to_str()), include_special_tokens=include
        )
        assert sequences(done.prefixes[0])[0] == [300] * include + tokenizer.encode(texts[0])


@pytest.mark.parametrize(("keep", "second"), [(False, " Två."), (True, "\n\nTvå.")])
def test_newlines_between_sentences(tmp_path, tokenizer, write_jsonl, keep, second):
    source = write_jsonl(tmp_path / "in", ["Ett.\n\nTvå."])
    done = preprocess(
        source, tmp_path / "x", tokenizer, split_sentences=True, lang="swedish", keep_newlines=keep
    )
    assert [tokenizer.decode(ids) for ids in sequences(done.prefixes[0])] == ["Ett.", second]


def test_hooks_from_a_file(cli, tmp_path, data, tokenizer, write_jsonl):
    hooks = tmp_path / "hooks.py"
    hooks.write_text(
        "keep = lambda t: None if 'x' in t else t.upper()\ncut = str.split\nbad = lambda t: 1 / "
        "0\nodd = len"
    )
    words = [
        "preprocess",
        "--input",
        write_jsonl(tmp_path / "in", ["a b", "x"]),
        "--tokenizer-model",
        data.parent,
    ]
    words += [
        "--output-prefix",
        tmp_path / "out",
        "--partitions",
        2,
        "--workers",
        1,
        "--keep-sequential-samples",
    ]
    result = cli(*words, "--filter", f"{hooks}:keep", "--splitter", f"{hooks}:cut", "--json").json
    assert (result["documents"], result["filtered"], result["skipped"]) == (1, 1, 1)
    assert [tokenizer.decode(ids) for ids in sequences(tmp_path / "out")] == ["A", "B"]
    assert (
        "ZeroDivisionError('division by zero') on the document that begins 'a b'"
        in cli(*words, "--filter", f"{hooks}:bad").refusal
    )
    assert "Return a list" in cli(*words, "--splitter", f"{hooks}:odd").refusal
    assert "Cannot load" in cli(*words, "--filter", f"{hooks}:missing").refusal


def test_a_merge_equals_converting_the_concatenation(
    tmp_path, corpus, texts, tokenizer, gpt2, write_jsonl, cli
):
    options = {"append_eod": True, "split_sentences": True, "lang": "sv"}
    parts = tmp_path / "parts"
    for n in range(3):
        preprocess(
            write_jsonl(tmp_path / "in", texts[70 * n : 70 * n + 70]),
            parts / str(n),
            tokenizer,
            **options,
        )
    (whole,) = preprocess(corpus, tmp_path / "whole", tokenizer, **options).prefixes
    assert files(merge(sorted(parts.iterdir()), tmp_path / "by-glob").prefix) == files(whole)
    for _ in range(2):  # the second time its own result lies in the folder
        assert (
            cli("merge", "--input", parts, "--output-prefix", parts / "all", "--json").json[
                "documents"
            ]
            == 200
        )
        assert files(parts / "all") == files(whole)
    with pytest.raises(BootcampError, match="different vocabularies"):
        merge([whole, preprocess(corpus, tmp_path / "other", gpt2).prefixes[0]], tmp_path / "x")
    with pytest.raises(BootcampError, match="not one of them"):
        merge([whole, parts / "0"], whole)

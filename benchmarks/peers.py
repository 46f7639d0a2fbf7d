"""The peers of benchmarks/data.py, each used as its own documentation shows: peers.py NAME ARGS."""

import json
import shutil
import sys
import tempfile
from pathlib import Path


def tokenize(source: str, tokenizer: str, prefix: str) -> None:
    """One task, whose tokenizer spreads each batch over all cores, so that it makes one dataset."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    with tempfile.TemporaryDirectory(dir=Path(prefix).parent) as folder:
        steps = [
            JsonlReader(str(Path(source).parent), glob_pattern=Path(source).name, recursive=False),
            MegatronDocumentTokenizer(
                f"{folder}/out",
                tokenizer_name_or_path=tokenizer,
                eos_token="<|endoftext|>",
                batch_size=1000,
            ),
        ]
        LocalPipelineExecutor(steps, logging_dir=f"{folder}/logs").run()
        for made in Path(folder, "out").iterdir():
            shutil.move(made, f"{prefix}_text_document{made.suffix}")


def bpe(source: str, output: str) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=32_000,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    with Path(source).open(encoding="utf-8") as lines:
        tokenizer.train_from_iterator((json.loads(line)["text"] for line in lines), trainer)
    tokenizer.save(output)


def minhash(shards: str, workers: str) -> None:
    """Its four stages and default settings, with the two changes that favour it most: words are
    cut at spaces and not by spaCy, and hashed with xxhash, given bytes as xxhash 4 requires."""
    import xxhash
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash as stages
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.word_tokenizers import WordTokenizer

    class Spaces(WordTokenizer):
        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    stages.create_hash_func = lambda _: lambda text: xxhash.xxh64_intdigest(text.encode())
    with tempfile.TemporaryDirectory() as out:
        signatures = stages.MinhashDedupSignature(f"{out}/signatures", language=Spaces())
        keep = [
            stages.MinhashDedupFilter(f"{out}/ids"),
            JsonlWriter(f"{out}/kept", compression=None),
        ]
        for number, (steps, tasks) in enumerate(
            [
                ([JsonlReader(shards), signatures], int(workers)),
                ([stages.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], 14),
                ([stages.MinhashDedupCluster(f"{out}/buckets", f"{out}/ids")], 1),
                ([JsonlReader(shards), *keep], int(workers)),
            ]
        ):
            logs = f"{out}/logs/{number}"
            LocalPipelineExecutor(
                steps, tasks, min(tasks, int(workers)), logs, start_method="fork"
            ).run()


if __name__ == "__main__":
    {"tokenize": tokenize, "bpe": bpe, "minhash": minhash}[sys.argv[1]](*sys.argv[2:])

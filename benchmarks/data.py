"""Times the data tools against their peers: whole processes, same input, same workers.

    ./bootcamp python benchmarks/data.py --megatron PATH/TO/Megatron-LM [--only dedup ...]

The text is the course's English and Swedish corpora, and any JSON Lines given with --more.
Megatron's scripts import Triton, which a CPU environment lacks: `pip install triton` first.
"""

import argparse
import filecmp
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from data_prep.jsonl import read_texts, write_records
from data_prep.tokenizer import Tokenizer
from labs.course import materials
from labs.system.tier import cpu_cores

OURS = [sys.executable, "-m", "labs.cli"]
PEERS = [sys.executable, str(Path(__file__).with_name("peers.py"))]
WORKERS = cpu_cores()

# A child inherits its parent's peak memory on Linux, so a small process must start the one
# measured.
_MEASURE = """
import os, subprocess, sys, time
began = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - began, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


@dataclass(frozen=True, order=True)
class Run:
    seconds: float
    peak_mb: float


def timed(*command: object, path: Path | None = None) -> Run:
    """The median of three runs, or one run if it takes over 20 seconds."""
    environment = os.environ | {"RAYON_NUM_THREADS": str(WORKERS), "HF_HUB_OFFLINE": "1"}
    environment |= {"PYTHONPATH": f"{path}:{os.environ.get('PYTHONPATH', '')}"} if path else {}
    runs: list[Run] = []
    while len(runs) < 3 and not (runs and runs[0].seconds > 20):
        words = [sys.executable, "-c", _MEASURE, *map(str, command)]
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
        runs.append(Run(*map(float, done.stdout.split())))
    return sorted(runs)[len(runs) // 2]


def save(texts: Iterable[str], path: Path) -> Path:
    write_records(({"text": text} for text in texts), path)
    return path


def show(name: str, run: Run, ours: Run | None = None, note: str = "") -> None:
    ratio = f"{run.seconds / ours.seconds:6.1f}× ours" if ours else f"{run.peak_mb:7.0f} MB "
    print(f"  {name:34}{run.seconds:8.2f} s {ratio}  {note}", flush=True)


def preprocess(texts: list[str], folder: Path, megatron: Path) -> None:
    vocabulary = folder / "gpt2"
    Tokenizer.load(materials.fetch("gpt2").path).save(vocabulary)
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}
    (vocabulary / "tokenizer_config.json").write_text(json.dumps(config))
    lines = save(texts, folder / "once.jsonl").read_bytes().splitlines(keepends=True)
    flags = [
        "--tokenizer-type",
        "HuggingFaceTokenizer",
        "--tokenizer-model",
        vocabulary,
        "--append-eod",
    ]
    peaks = {}
    for label, size in [("unrepeated", sum(map(len, lines))), ("40 MB", 40e6), ("400 MB", 400e6)]:
        source, number = folder / "in.jsonl", 0
        with source.open("wb") as file:
            while file.tell() < size:
                number += bool(file.write(lines[number % len(lines)]))
        print(f"preprocess, {label}: {source.stat().st_size / 1e6:.0f} MB, {number:,} documents")
        common = [*flags, "--input", source, "--output-prefix"]
        ours = timed(*OURS, "preprocess", *common, folder / "ours", "--workers", WORKERS)
        peaks[label] = ours.peak_mb
        show("ours", ours)
        tools, theirs = megatron.resolve() / "tools", folder / "theirs"
        peers = {
            "preprocess_data.py": [
                sys.executable,
                tools / "preprocess_data.py",
                *common,
                theirs,
                "--workers",
                WORKERS,
            ],
            "preprocess_data_fast.py": [
                sys.executable,
                tools / "preprocess_data_fast.py",
                *common,
                theirs,
                "--use-gigatoken",
            ],
            "datatrove": [*PEERS, "tokenize", source, vocabulary / "tokenizer.json", theirs],
        }
        for name, command in {} if label == "40 MB" else peers.items():
            run = timed(*command, path=megatron.resolve())
            pairs = [
                (f"{folder}/ours_text_document{end}", f"{theirs}_text_document{end}")
                for end in (".bin", ".idx")
            ]
            same = all(filecmp.cmp(a, b, shallow=False) for a, b in pairs)
            show(name, run, ours, "identical files" if same else "FILES DIFFER")
            for _, theirs_file in pairs:
                Path(theirs_file).unlink()
    print(f"  peak memory at 400 MB is {peaks['400 MB'] / peaks['40 MB']:.2f}× that at 40 MB")


def bpe(texts: list[str], folder: Path) -> None:
    source = save(texts, folder / "in.jsonl")
    print(f"BPE training at 32,000 tokens, {source.stat().st_size / 1e6:.0f} MB")
    ours = timed(
        *OURS,
        "tokenizer",
        "train",
        "--input",
        source,
        "--vocab-size",
        32_000,
        "--output",
        folder / "a",
    )
    show("ours", ours)
    theirs = timed(*PEERS, "bpe", source, folder / "b.json")
    same = Tokenizer.load(folder / "a").merges == Tokenizer.load(folder / "b.json").merges
    show("tokenizers", theirs, ours, "same merges" if same else "MERGES DIFFER")


def similarity(a: list[str], b: list[str]) -> float:
    """Plain sets of 5-grams: nothing of the code under test."""
    first, second = ({tuple(words[n : n + 5]) for n in range(len(words) - 4)} for words in (a, b))
    return len(first & second) / len(first | second)


def dedup(texts: list[str], folder: Path) -> None:
    chance = random.Random(0)
    words = "".join(c if c.isalnum() else " " for c in " ".join(texts).lower()).split()
    pieces = [words[at : at + 300] for at in range(0, len(words) - 300, 300)]  # nothing repeated
    chance.shuffle(pieces)

    def edited(piece: list[str], edits: int) -> list[str]:
        places = set(chance.sample(range(len(piece)), edits))
        return [chance.choice(words) if n in places else word for n, word in enumerate(piece)]

    def run(documents: list[list[str]], *more: object) -> Run:
        source = save(map(" ".join, documents), folder / "in.jsonl")
        return timed(
            *OURS,
            "dedup",
            "--input",
            source,
            "--output",
            folder / "out.jsonl",
            "--threshold",
            0.8,
            *more,
        )

    copies = [edited(piece, chance.randint(1, 14)) for piece in pieces[:3000]]
    ours = run(pieces + copies, "--pairs", folder / "pairs.jsonl")
    print(
        f"dedup, {(folder / 'in.jsonl').stat().st_size / 1e6:.0f} MB, {len(pieces + copies):,} "
        f"documents"
    )
    removed = {
        json.loads(line)["removed"] for line in (folder / "pairs.jsonl").read_text().splitlines()
    }
    planted = [
        (similarity(a, b), len(pieces) + n in removed)
        for n, (a, b) in enumerate(zip(pieces, copies, strict=False))
    ]
    close, far = [hit for j, hit in planted if j >= 0.85], [hit for j, hit in planted if j <= 0.75]
    show(
        "ours",
        ours,
        note=f"found {sum(close)} of {len(close)} at 0.85+, {sum(far)} of {len(far)} at 0.75-",
    )
    lines = (folder / "in.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "shards").mkdir()
    for shard in range(WORKERS):  # datatrove's unit of parallel work is a file
        (folder / "shards" / f"{shard}.jsonl").write_bytes(b"".join(lines[shard::WORKERS]))
    show("datatrove MinHash", timed(*PEERS, "minhash", folder / "shards", WORKERS), ours)

    template = pieces[0]
    for name, documents in {
        "distinct documents": pieces,
        "all near-duplicates": [edited(template, 2) for _ in pieces],
        "one template, none duplicates": [template[:245] + piece[:55] for piece in pieces],
    }.items():
        small, large = run(documents[: len(documents) // 10]), run(documents)
        print(
            f"  {name:34}{small.seconds:8.2f} s, and {large.seconds:.2f} s at ten times the input: "
            f"{large.seconds / small.seconds:.1f}×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megatron", type=Path, help="a Megatron-LM checkout, for its tools/")
    parser.add_argument("--more", nargs="*", type=Path, default=[], help="further JSON Lines")
    parser.add_argument("--only", nargs="+", choices=["preprocess", "bpe", "dedup"])
    arguments = parser.parse_args()
    chosen = arguments.only or ["bpe", "dedup", "preprocess"]
    if "preprocess" in chosen and not arguments.megatron:
        parser.error("the preprocess comparison needs --megatron")
    texts = list(read_texts([materials.corpus("EN"), materials.corpus("SV"), *arguments.more]))
    random.Random(0).shuffle(texts)
    print(f"{WORKERS} workers, {time.strftime('%Y-%m-%d')}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            if name == "preprocess":
                preprocess(texts, Path(folder), arguments.megatron)
            else:
                {"bpe": bpe, "dedup": dedup}[name](texts, Path(folder))


if __name__ == "__main__":
    main()

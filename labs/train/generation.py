"""Text from a checkpoint. It runs on one rank, whatever layout the model was trained under."""

import math
import re
from dataclasses import dataclass, replace
from itertools import takewhile

from data_prep.errors import BootcampError
from data_prep.inputs import SURROGATE, PathLike
from labs.parallel.launcher import launch
from labs.spec.options import Options, option
from labs.train.checkpoints import Checkpoint, require_checkpoint
from labs.train.spans import SPECIAL, out_of_turn, sentinels


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """Sampling"""

    max_new_tokens: int = option("tokens to add at most", 100, least=1, most=100_000)
    temperature: float = option("0 always takes the likeliest token", 0.8, most=100)
    top_k: int = option("sample among this many tokens; 0 for all", 40)
    top_p: float = option(
        "and among the fewest that hold this much probability; 0 for all", 0.0, most=1
    )
    num_samples: int = option("texts to write", 1, least=1, most=1024)
    seed: int = option("the same seed gives the same text", 1234)


def generate(
    load: PathLike,
    prompt: str = "",
    *,
    ckpt_step: int | None = None,
    device: str = "auto",
    **sampling: float,
) -> list[str]:
    """Each text is the prompt and what the model adds, up to the end of a document.

    `sampling` takes the fields of `Sampling`. An empty prompt starts a new document. For T5, the
    prompt has gaps, written <extra_id_0>, <extra_id_1>, ..., and they come back filled, in [ ].
    """
    settings = Sampling(**sampling)  # type: ignore[arg-type]
    checkpoint = require_checkpoint(load, ckpt_step)
    tokenizer = checkpoint.tokenizer()
    if SURROGATE.search(prompt):
        raise BootcampError("The prompt is not valid UTF-8. Check the terminal's encoding.")
    if checkpoint.model.model_type == "t5":
        return _fill_gaps(checkpoint, prompt, settings, device)
    context = tokenizer.encode(prompt)
    start = context or ([] if tokenizer.eod is None else [tokenizer.eod])
    if not start:
        raise BootcampError("This vocabulary has no token to start a document with. Give --prompt.")
    (continuations,) = launch(_sample, 1, checkpoint, start, tokenizer.eod, settings, device=device)
    return [tokenizer.decode(context + ids) for ids in continuations]


def _fill_gaps(checkpoint: Checkpoint, prompt: str, settings: Sampling, device: str) -> list[str]:
    tokenizer, spec = checkpoint.tokenizer(), checkpoint.model
    pieces, marks = re.split(r"<extra_id_\d+>", prompt), sentinels(tokenizer)
    gaps = marks[: len(pieces) - 1]
    encoded = tokenizer.encode(pieces[0])
    for gap, piece in zip(gaps, pieces[1:], strict=False):
        encoded += [gap, *tokenizer.encode(piece)]
    if not 1 < len(pieces) <= len(marks) + 1 or len(encoded) > spec.seq_length:
        raise BootcampError(
            f"T5 fills gaps. Give a --prompt of up to {spec.seq_length} tokens with 1 to "
            f"{len(marks)} of them, such as 'The <extra_id_0> of the union'."
        )
    settings = replace(
        settings, max_new_tokens=min(settings.max_new_tokens, spec.target_length - 1)
    )
    start, end = [tokenizer.vocab[SPECIAL["bos"]], gaps[0]], tokenizer.vocab[SPECIAL["eos"]]
    (answers,) = launch(_sample, 1, checkpoint, start, end, settings, encoded, device=device)

    def span(answer: list[int], gap: int) -> str:
        after = answer[answer.index(gap) + 1 :] if gap in answer else []
        return f"[{tokenizer.decode(takewhile(lambda token: token not in marks, after))}]"

    return [
        pieces[0]
        + "".join(
            span(start + answer, gap) + piece for gap, piece in zip(gaps, pieces[1:], strict=True)
        )
        for answer in answers
    ]


def next_token_logits(load: PathLike, prompt: str) -> list[float]:
    """The model's score for every token of its vocabulary, as the one to follow `prompt`."""
    checkpoint = require_checkpoint(load)
    ids = checkpoint.tokenizer().encode(prompt)
    if not ids:
        raise BootcampError("The prompt is empty. Give at least one character.")
    return launch(_last_logits, 1, checkpoint, ids)[0]


def _last_logits(checkpoint: Checkpoint, ids: list[int]) -> list[float]:
    import torch

    from labs.train.inference import LoadedModel

    return LoadedModel(checkpoint).last_logits(torch.tensor([ids]))[0].tolist()


def _sample(
    checkpoint: Checkpoint,
    start: list[int],
    eod: int | None,
    settings: Sampling,
    encoded: list[int] | None = None,
) -> list[list[int]]:
    import torch

    from labs.train.inference import LoadedModel

    model = LoadedModel(checkpoint)
    generator = torch.Generator().manual_seed(settings.seed)
    ids = torch.tensor([start] * settings.num_samples)
    for _ in range(settings.max_new_tokens):
        logits = model.last_logits(ids, encoded).double()
        for row, written in enumerate(ids.tolist() if encoded else ()):
            logits[row, out_of_turn(written, encoded or [], model.tokenizer)] = -math.inf
        scores, order = logits.sort(descending=True, stable=True)
        keep = 1 if settings.temperature == 0 else settings.top_k or scores.size(1)
        scores = (scores[:, :keep] - scores[:, :1]) / (settings.temperature or 1)
        if settings.top_p:
            chances = scores.softmax(1)
            scores[chances.cumsum(1) - chances >= settings.top_p] = -math.inf
        choice = torch.multinomial(scores.softmax(1), 1, generator=generator)
        ids = torch.cat([ids, order.gather(1, choice)], dim=1)
        if eod is not None and (ids[:, len(start) :] == eod).any(1).all():
            break
    rows = ids[:, len(start) :].tolist()
    return [row[: row.index(eod)] if eod in row else row for row in rows]

"""Checks for lab 1-2."""

from collections.abc import Callable
from typing import Any

from labs.course.checks.compare import expect


def count_parameters(answer: Callable[..., Any]) -> None:
    for layers, h, vocab, positions, wanted in [
        (12, 768, 50_257, 1024, 124_439_808),
        (1, 2, 5, 3, 94),
    ]:
        mistakes = {
            "The last LayerNorm is missing.": wanted - 2 * h,
            "The positions have a table too.": wanted - positions * h,
            "The output layer is the token table: count it once.": wanted + vocab * h,
            "The biases and norms of the blocks are missing.": wanted - 13 * layers * h,
            "Each matrix has a bias, with a value for each output.": wanted - 9 * layers * h,
            "Each block has two norms, with a scale and a shift each.": wanted - 4 * layers * h,
        }
        expect(
            f"For {layers} layers of width {h}",
            answer(layers, h, vocab, positions),
            wanted,
            mistakes,
        )


def days(answer: Callable[..., Any]) -> None:
    forward = 175e9 * 300e9 / (1024 * 140e12) / 86_400
    mistakes = {
        "With recomputation the forward pass runs twice: 8, not 6.": 6 * forward,
        "That is seconds.": 8 * forward * 86_400,
        "That is hours.": 8 * forward * 24,
        "A TFLOP is 10¹² FLOPs.": 8e12 * forward,
    }
    expect(
        "For GPT-3 with recomputation", answer(175e9, 300e9, 1024, 140, True), 8 * forward, mistakes
    )
    mistakes = {"The 8 includes recomputation. Without it, it is 6.": 8 * forward}
    expect("Without recomputation", answer(175e9, 300e9, 1024, 140, False), 6 * forward, mistakes)


def days_from_mfu(answer: Callable[..., Any]) -> None:
    wanted = 6 * 7e9 * 2e12 / (512 * 312e12 * 0.4) / 86_400
    mistakes = {
        "MFU counts model FLOPs, so it is always 6. The 8 makes it 33% too high.": wanted * 8 / 6,
        "No run reaches the peak: multiply it by the MFU.": wanted * 0.4,
    }
    for recompute in (False, True):
        got = answer(7e9, 2e12, 512, 312, 0.4, recompute)
        expect(f"For 7B on 2T tokens with recompute={recompute}", got, wanted, mistakes)


def state_gib(answer: Callable[..., Any]) -> None:
    mistakes = {
        "Those are GB. A GiB is 2³⁰ bytes.": 9 * 2**30 / 1e9,
        "Gradients are kept in fp32, which makes 18 bytes, not 16.": 8.0,
        "Without the distributed optimizer, more copies save nothing.": 4.5,
    }
    expect("For 2³⁰ parameters in 2 shards and 4 copies", answer(2**30, 2, 4, False), 9.0, mistakes)
    mistakes = {"Weights and gradients stay whole on every copy.": 2.25}
    expect("With the distributed optimizer", answer(2**30, 2, 4, True), 4.5, mistakes)

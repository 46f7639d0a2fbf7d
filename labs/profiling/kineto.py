"""Traces of the PyTorch profiler, in Chrome's JSON format: reading and scrubbing them."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from data_prep.errors import BootcampError
from labs.profiling.trace import GpuOp, RankTrace, Span, kernel_kind, range_name

MAX_BYTES = 2**30

_GPU = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_CALLS = ("cuda_runtime", "cuda_driver", "runtime")
# Python frames carry paths, and the header a host and a user name.
_SHAREABLE = {*_GPU, *_CALLS, "user_annotation", "gpu_user_annotation", "cpu_op", "ac2g"}
_EVENT_KEYS = ("ph", "cat", "name", "pid", "tid", "ts", "dur", "id", "bp")
_ARGUMENTS = ("correlation", "device", "stream", "grid", "block", "bytes", "External id")


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        with (gzip.open if packed else open)(path, "rb") as source:
            raw = source.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise BootcampError(f"{path} holds over 1 GiB of JSON. Record fewer steps.")
        if (encoding := json.detect_encoding(raw)) != "utf-8":
            raw = codecs.decode(raw, encoding).encode()
        if raw.lstrip()[:1] not in (b"{", b"["):
            raise _foreign(path)
        document = orjson.loads(raw)
        document = {"traceEvents": document} if isinstance(document, list) else document
        if "traceEvents" not in document:
            raise _foreign(path)
        yield document
    except BootcampError:
        raise
    except (EOFError, zlib.error, gzip.BadGzipFile, ValueError) as error:
        raise BootcampError(
            f"{path} is cut short or damaged ({error}). Copy or record it again."
        ) from error
    except (KeyError, TypeError, AttributeError) as error:
        raise _foreign(path) from error


def _foreign(path: Path) -> BootcampError:
    return BootcampError(
        f"{path} is not a profile. Give a .nsys-rep, its .sqlite export or a PyTorch trace "
        "(.json or .json.gz)."
    )


def _ns(microseconds: float) -> int:
    whole = int(microseconds)  # since 1970 they are too many to multiply as a float
    return whole * 1000 + round((microseconds - whole) * 1000)


def read_kineto(path: Path) -> list[RankTrace]:
    with _opened(path) as document:
        base = int(document.get("baseTimeNanoseconds", 0))
        devices = document.get("deviceProperties") or [{}]
        trace = RankTrace(int(document.get("distributedInfo", {}).get("rank", 0)))
        launches, on_gpu = {}, []
        for event in document["traceEvents"]:
            if event.get("ph") != "X":
                continue
            category, start = event.get("cat", "").lower(), base + _ns(event["ts"])
            span = Span(str(event["name"]), start, start + _ns(event["dur"]))
            link = event.get("args", {}).get("correlation")
            if category in _GPU:
                kind = kernel_kind(span.name) if category == "kernel" else "memory"
                on_gpu.append((span, kind, link))
            elif category in _CALLS:
                launches[link] = start
                if "Synchronize" in span.name:
                    trace.syncs.append(span)
            elif category == "user_annotation":
                trace.ranges.append(span._replace(name=range_name(span.name)))
    if not trace.named("step"):  # the profiler's own marks will do
        trace.ranges = [
            span._replace(name="step") if span.name == "ProfilerStep" else span
            for span in trace.ranges
        ]
    if not trace.named("communication"):
        trace.ranges += [
            span._replace(name="communication")
            for span in trace.ranges
            if span.name.startswith("gloo:")
        ]
    launches.pop(None, None)
    trace.ops = [GpuOp(*span, kind, launches.get(link)) for span, kind, link in on_gpu]
    trace.device = devices[0].get("name") if trace.ops else None
    return [trace] if trace.ops or trace.ranges else []


def scrub_kineto(path: Path, output: Path) -> None:
    def only(mapping: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: mapping[key] for key in keys if key in mapping}

    with _opened(path) as document:
        clean = only(document, ("schemaVersion", "displayTimeUnit", "baseTimeNanoseconds")) | {
            "distributedInfo": only(document.get("distributedInfo", {}), ("rank", "world_size")),
            "deviceProperties": [
                only(device, ("id", "name")) for device in document.get("deviceProperties", [])
            ],
            "traceEvents": [
                only(event, _EVENT_KEYS) | {"args": only(event.get("args", {}), _ARGUMENTS)}
                for event in document["traceEvents"]
                if event.get("cat", "").lower() in _SHAREABLE
            ],
        }
    content = orjson.dumps(clean)
    output.write_bytes(gzip.compress(content, mtime=0) if output.suffix == ".gz" else content)

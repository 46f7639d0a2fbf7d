"""A micro-batch's forward and backward pass, recorded once and replayed with a single launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from labs.train.datasets import MicroBatch

_WARM_UPS = 3  # compiling, autotuning and lazy allocation may not happen while recording


def leave_default_stream() -> None:
    """Call before building the model. The default stream cannot be recorded, and DDP's hooks stay
    on the stream that they were made on, so the whole run moves to another."""
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())


def capture(work: Callable[[], None]) -> Callable[[], None]:
    for _ in range(_WARM_UPS):
        work()
    graph = torch.cuda.CUDAGraph()
    # thread_local: NCCL's watchdog thread goes on asking CUDA about earlier work meanwhile.
    with torch.cuda.graph(
        graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"
    ):
        work()
    return graph.replay


class Replay:
    """A graph reads and writes fixed addresses, so inputs are copied in and the loss is copied out.

    Making one leaves rubbish in the gradient buffers.
    """

    def __init__(self, forward: Callable[[MicroBatch], Tensor], example: MicroBatch) -> None:
        self._batch = {name: tensor.clone() for name, tensor in example.items()}
        self._scale = torch.ones(1, device=example["labels"].device)
        self._loss = torch.zeros_like(self._scale, dtype=torch.float64)

        def work() -> None:
            total = (forward(self._batch).float() * self._batch["loss_mask"]).sum()
            self._loss.copy_(total.detach())
            (total * self._scale).backward()

        self._replay = capture(work)

    def __call__(self, batch: MicroBatch, scale: Tensor) -> Tensor:
        """Add the gradient of `scale` × the summed loss to the buffers, and return that sum."""
        self._scale.copy_(scale)
        for name, tensor in batch.items():
            self._batch[name].copy_(tensor)
        self._replay()
        return self._loss[0].clone()

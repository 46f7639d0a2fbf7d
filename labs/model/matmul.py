"""x @ weight.T, by the faster of PyTorch's two CPU libraries."""

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def is_plain_cpu(x: Tensor) -> bool:
    """Real fp32 values on a CPU: not a dry run's, and not being compiled."""
    if torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and x.is_cpu and x.dtype == torch.float32


def times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """Without autograd. The default, MKL, leaves some of an AMD processor's instructions unused."""
    if _HAS_ONEDNN and is_plain_cpu(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return F.linear(x, weight)

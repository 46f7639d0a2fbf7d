"""Importing megatron-core where there is no Transformer Engine, Apex or Triton."""

import importlib
import importlib.util
import sys
import types
import warnings
from typing import Any

# megatron-core imports these unconditionally, and they need Triton, which a CPU build of PyTorch
# lacks. They serve paged MoE stashing and Mamba. A fake `triton` would break torch instead.
TRITON_MODULES = (
    "megatron.core.transformer.moe.ops.paged_stash",
    "megatron.core.ssm.ops.common.causal_conv1d_varlen",
)

# Warnings that every run would print and no user can act on.
_NOISE = (
    "Transformer Engine|transformer_engine|Apex",  # we use the plain PyTorch layers by choice
    "MimoModelConfig is experimental",  # the optimizer imports it; nothing uses it
    "(all_gather_into|reduce_scatter)_tensor` is deprecated",  # Megatron's calls, on torch 2.13
    "intent is to load in a single process|argument order of load",  # likewise
    "using the device under current context",  # each rank has set its own
)


class _NeedsTriton(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise RuntimeError(f"{self.__name__}.{name} needs Triton and a GPU.")

        return refuse


def import_megatron() -> None:
    """Call this before the first `import megatron.core`."""
    if importlib.util.find_spec("triton") is None:
        for name in TRITON_MODULES:
            sys.modules.setdefault(name, _NeedsTriton(name))
    warnings.filterwarnings("ignore", message=f"(?s).*({'|'.join(_NOISE)})")
    importlib.import_module("megatron.core")

"""Running code on ranks."""

from labs.parallel.launcher import RankError, launch
from labs.parallel.rank import rank_device

__all__ = ["RankError", "launch", "rank_device"]

"""What a lab needs besides the toolkit: its checks, its materials and its sizes."""

from labs.course.exercises import check
from labs.course.notebook import begin
from labs.system.paths import set_aside
from labs.system.tier import by_tier

__all__ = ["begin", "by_tier", "check", "set_aside"]

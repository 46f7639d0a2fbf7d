"""What a lab does on its way in."""

import os
import sys

from data_prep.progress import in_notebook
from labs.system.paths import workspace


def begin() -> None:
    """Work in the workspace, so that a lab's paths are short and the same for everyone."""
    root = workspace()
    root.mkdir(parents=True, exist_ok=True)
    os.environ["BOOTCAMP_WORKSPACE"] = str(root)  # a relative setting must survive the move
    os.chdir(root)
    import matplotlib

    if in_notebook():
        sys.modules["IPython"].get_ipython().run_line_magic("matplotlib", "inline")
    matplotlib.rcParams.update(
        {
            "axes.spines.right": False,
            "axes.spines.top": False,
            "figure.constrained_layout.use": True,
            "figure.dpi": 90,
            "figure.figsize": (6.5, 3.2),
            "legend.frameon": False,
        }
    )

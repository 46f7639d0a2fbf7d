"""The one exception that means "the input needs changing", as opposed to a bug."""


class BootcampError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]

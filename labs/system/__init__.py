"""The machine, the workspace and the size tier. No torch."""

"""What the notebooks and the `bootcamp` command call. docs/api.md lists the public names."""

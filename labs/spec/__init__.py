"""The one description of a model and of a layout. No torch."""

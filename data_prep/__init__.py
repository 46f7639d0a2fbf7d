"""From raw text to Megatron's .bin/.idx. Takes paths; never imports torch or labs.

docs/api.md lists the public names.
"""

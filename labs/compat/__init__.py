"""Every patch to torch or megatron-core. No file of either is changed.

Each patch has its reason beside it and a test in tests/test_compat.py that fails without it.
They are applied inside ranks, never in the notebook's own process.
"""

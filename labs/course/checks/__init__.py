"""The exercise checks: a module a lab, and a function an exercise that raises `Wrong`.

A check looks for the usual mistakes first, so that it can name them. It never uses the reference
answer, which has to pass it too.
"""

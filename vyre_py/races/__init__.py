"""Race detection by happens-before, over a stream of accesses, barriers, fences and atomics.

It computes no values and knows no language: a site is whatever the caller uses to name an instruction.
"""

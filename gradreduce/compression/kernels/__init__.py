"""Kernels for 2-bit compression. Internal.

Every implementation has the functions of `two_bit_xla` and uses its layout.
"""

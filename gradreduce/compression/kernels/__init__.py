"""Kernels for the codecs. Internal.

`two_bit_pallas` has the functions `quantize`, `dequantize_sum`, `encode_rows` and `sum_rows` of
`two_bit_xla`, and gives the same bits.
"""

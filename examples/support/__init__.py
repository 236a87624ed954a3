"""Data, pictures and options for the examples. Nothing here is part of gradreduce."""

"""A slot's key-value state. Its journal (a changelog topic) is the truth, and the local disk is a cache.

`entries` holds keys and values in arrays, `changes` is what a batch reads and writes, and `store` keeps it in
the sorted files of `runs`.
"""

"""A slot's key-value state. Its journal (a changelog topic) is the truth, and the local disk is a cache.

`changes` is what a batch reads and writes, `store` keeps it in RocksDB, and `bloom` spares it look-ups.
"""

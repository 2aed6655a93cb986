"""Data contracts: what a stream promises, read from a workspace's files and compiled to column expressions.

The model:      `workspace` loads a `stream`, which is a `pipeline`, a schema and a `contract`; `join`;
                `migration` between two major versions; `overrides`.
Reading a file: `loader` builds a Contract, with `odcs` for the file and `rules` for what it asks of records.
SQL:            `sql` compiles it; `expressions` binds it to a stream's fields, for repairs and migrations.
Records:        `validation` runs every check that needs no state; `home_key` and `key_formats` place them.
Changes:        `diff` compares two versions of a stream.
"""

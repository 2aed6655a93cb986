"""Reads a contract file in the Open Data Contract Standard (ODCS), and reports each fault with its line.

`node` is a position in the file. `standard` checks the file against the standard's JSON Schema. `properties`
pairs its properties with the record's fields. `personal` finds the personal data, and `custom_properties`
reads Headrace's own extensions.
"""

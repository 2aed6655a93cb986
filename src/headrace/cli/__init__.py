"""The command line. A command parses its options, calls one function of a lower package, and prints.

`main` lists the commands. They import what they call only when they run, so that `--help` is quick.
"""

"""What changed between two versions of a stream, whom that breaks, and whether it may pass. No I/O.

`streams` is the entry point, and `model` has its inputs and its result. `schemas`, `fields`, `rules`,
`objectives`, `record_types` and `pipelines` each compare one aspect. Rules are compared by meaning:
`requirements` restates them as `conditions`, of which one can be shown to imply another.
"""

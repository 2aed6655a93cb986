"""A connector's file as a typed model: `connector` and its `sections`, with the JSON `paths`, `urls` and
`secrets` that they hold. `files` loads a workspace's connectors, and is the only module here to need Polars.
"""

"""Running a connector against Kafka. `task` reads the API and commits, `records` converts the items,
`cursor_store` keeps the source offset (the cursor), and `handle` serves `status`, `reset` and `skip`.
"""

"""The exactly-once consume-process-produce loop. It knows inputs, outputs and state, and no contracts.

`api` is what a gate or join implements, and `batch` holds the records that it gets.
`stream_processor` runs it: `consumer` reads, `tasks` commits, and `stores` restores and writes state.
`barrier` tells when a drain is over and state may expire. `budget` shares a worker's memory between jobs.
"""

"""The monitor: it evaluates each stream's objectives, publishes its health, and alerts its owners.

`watch` runs one round for one stream, and `app` schedules the rounds in Faust. `evidence` is what a round
measures on. `ledger_objectives`, `sample_objectives` and `expectations` measure a contract's objectives;
`expiry` and `id_reuse` are checks that every stream has. `state` lasts between rounds, and `alerts` posts.
"""

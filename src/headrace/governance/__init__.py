"""Change control: who may change what an environment runs, and how a change is rolled out and back.

The audit topic is the only store. Every reader folds its signed events into the same `GovernanceState`.

- The topic: `events`, `chain` (record format and hashes), `signatures`, `audit_log` (reading and appending).
- The fold, which never touches Kafka: `fold` applies `proposal_rules`, `rollout_rules` and
  `intervention_rules` to a `state`, under the `policy` and its `quorum`.
- What is governed: `resources` and their `files`. What to run now: `versions`, and `approved` for a worker.
- Commands: `actions` write events, and `reports` read them.
- A rollout: the `executor` holds a `lease`, and evaluates each `canary` step by the ledger and `acks`.
- `backend` declares what this package needs from those above it. `ops.rollout` implements that.
"""

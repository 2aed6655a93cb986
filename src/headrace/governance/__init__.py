"""Change control as a pure fold over the audit topic: events, policy, signatures and states."""

"""Change control's commands as functions. Each takes an AuditLog; those that act take a Signer too."""

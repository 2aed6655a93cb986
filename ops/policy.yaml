# An example. Replace each key with the line in that person's .pub file; see docs/changes.md.
people:
  alice: {key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDk0p/V31dIDaRik1CRn+dO2yLXsPU7+JLT6UPpN/PPt, roles: [steward, oncall]}
  bob: {key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDxGnWVCx5JEGqnkDZO/Dkik7fVz3MDmV79fC5KSauc7, roles: [steward]}
  carol: {key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIHgOVt0jqBW3qE/jqpkcZG6nHkMaR+llXxkM2DhK7M01, roles: [steward, oncall]}

# Every rule that covers a change must be met.
rules:
  - {risk: low, approvals: 0}
  - {risk: high, role: steward, approvals: 1, lifetime: 3d}
  - {resource: policy, role: steward, approvals: 2}

may:
  breakGlass: [oncall]

rollout:
  canaryPercent: 25
  minRecords: 100
  differPercent: 1

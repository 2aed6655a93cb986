"""Settings and users' files: `headrace.toml`, YAML read with line numbers, units, the stack's folder."""

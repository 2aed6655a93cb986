"""For users' tests: `plugin` is the pytest plugin, whose fixture validates records with no broker."""

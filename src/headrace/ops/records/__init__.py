"""Reading records for people: `display` masks personal data, and `validated` reads a validated topic."""

"""One worker decodes orders, applies five rules, drops duplicates and adds a geohash, exactly once."""

"""Makes a `Job`, still without cards: from flags, from a state file, or from a manifest."""

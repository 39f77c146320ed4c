"""Who does what: which cards a job gets, which is the master, and each card's share of the batch."""

"""Feature extractors and the scores computed from their features. Is handed images, and knows nothing of training."""

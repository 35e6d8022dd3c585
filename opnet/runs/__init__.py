"""A run's folder: making it, resuming it, and asking it questions."""

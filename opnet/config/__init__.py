"""From what the user types to a checked configuration. Nothing here imports torch."""

"""The commands that look at runs: ``show`` and ``compare``."""

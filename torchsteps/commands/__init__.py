"""The commands of the terminal: ``verify``, ``show`` and ``compare``."""

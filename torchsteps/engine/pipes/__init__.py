"""The operator ``|``: what it accepts, what it builds, and how that prints."""

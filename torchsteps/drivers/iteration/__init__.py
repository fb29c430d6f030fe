"""Passes over data. ``one_pass.py`` has the path of one batch."""

"""Telling what a run has changed in plain attributes and variables, saving that, and putting it back."""

"""Trying a pipe, and undoing what that changed."""

"""Pieces, pipes and the run."""

from .pipes.pipeline import Pipeline

__all__ = ["Pipeline"]  # Loading it completes pipe_type.py, so that `|` works whichever part is imported first.

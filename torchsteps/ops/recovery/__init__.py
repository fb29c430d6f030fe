"""Keeping a run alive through bad batches."""

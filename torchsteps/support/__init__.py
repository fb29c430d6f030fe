"""Helpers for tensors, random numbers, ranks and files. They know nothing of pipes."""

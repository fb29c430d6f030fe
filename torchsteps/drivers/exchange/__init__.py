"""Exchanging gradients between ranks."""

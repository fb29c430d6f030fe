"""Masking, for the files of this folder."""

from ..base.secrets import masked

__all__ = ["masked"]

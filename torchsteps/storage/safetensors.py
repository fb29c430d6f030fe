# TRANSITION
from .weight_files import can_hold, read, write

__all__ = ["can_hold", "read", "write"]

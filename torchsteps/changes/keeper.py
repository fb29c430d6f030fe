from ..checkpoint.attributes.also_and_ignore import check_also, check_ignore
from ..checkpoint.attributes.keeper import Keeper

__all__ = ["Keeper", "check_also", "check_ignore"]

"""What the error of a script says about its ranks."""

import traceback

import torch.distributed as dist

_LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_FOLLOWED = "this followed from an error elsewhere"  # in the note that a run adds


def follows_another_rank(error: BaseException) -> bool:
    return any(_FOLLOWED in note for note in getattr(error, "__notes__", ()))


def lacks_launcher(error: BaseException) -> bool:
    """Whether the script has missed a launcher's variable, or failed in ``torch.distributed`` with no other rank."""
    if isinstance(error, KeyError) and any(error.args == (name,) for name in _LAUNCHERS_VARIABLES):
        return True
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    has_group = dist.is_available() and dist.is_initialized()
    return not has_group and any(module.startswith(dist.__name__) for module in modules)

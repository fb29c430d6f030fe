"""What a program of the zoo is."""

from collections.abc import Callable
from dataclasses import dataclass


def rows_of_first_tensor(batch):
    first = batch[0] if isinstance(batch, (list, tuple)) else batch
    return first.tolist()


@dataclass
class Program:
    """One job, written twice over the same objects. A function builds it, and only one of the two is then run.

    Attributes:
        plain: The plain loop, a generator that yields values under the names that the pipe gives them. It gets
            ``ranks`` (see ``by_hand.py``), whose calls do nothing in one process.
        pipe: Makes the pipe. It calls its argument in place of ``ts.Iteration``, so that ``Capture`` can be added.
        state: Gives, by name, all that the two must agree on in the end: modules, optimizers, plain values.
            On two ranks, the plain loop copies the buffers of these modules from the first rank, as DDP does.
        samples: Gives something for each sample of a batch by which it is known, whatever its augmentation.
            ``None`` if each rank makes data of its own.
    """

    plain: Callable
    pipe: Callable
    state: Callable
    samples: Callable | None = rows_of_first_tensor

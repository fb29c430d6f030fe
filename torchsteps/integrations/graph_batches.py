"""The graphs of torch_geometric and DGL, and their batches."""

import numbers
from typing import Any


def is_graph(value: Any) -> bool:
    return hasattr(type(value), "num_nodes")


def stated_size(value: Any) -> int | None:
    """The number of graphs in a batch of them, or of the seed nodes or events in a sampled graph."""
    # Any other object's batch_size may be the loader's, which a last batch does not reach.
    names = ("num_graphs", "batch_size", "num_events") if is_graph(value) else ("num_graphs",)
    for name in names:
        size = getattr(value, name, None)
        if isinstance(size, numbers.Integral):
            return int(size)
    return None


def stacked_tensors(graph: Any) -> dict[str, Any] | None:
    """Those of a dense batch, which have one row for each graph."""
    return graph.to_dict() if hasattr(graph, "to_data_list") else None

"""Tensors that stay in a checkpoint's files until it is known which part of each this rank needs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..storage import shards, store, weight_files
from ..support import devices
from ..support.containers import map_leaves
from ..support.tensors import is_dense, is_sharded

ON_THE_HOST, ON_THE_DEVICE = "host", "device"  # the layouts of tensors that are no DTensors


def layout_of(tensor: Any) -> str:
    if is_sharded(tensor):
        return f"{tuple(tensor.device_mesh.shape)} {tuple(tensor.placements)}"
    return ON_THE_HOST if tensor.is_cpu else ON_THE_DEVICE


class StoredTensor:
    """One that is yet to be read."""

    def __init__(self, fill: shards.Fill, key: str, shape: Iterable[int], dtype: torch.dtype, layout: str = "") -> None:
        self._fill = fill
        self.key, self.shape, self.dtype, self.layout = key, torch.Size(shape), dtype, layout

    def into(self, empty: Tensor) -> Tensor:
        self._fill(self.key, empty)
        return empty

    def whole(self, device: torch.device = devices.CPU) -> Tensor:
        return self.into(torch.empty(self.shape, dtype=self.dtype, device=device))

    def like(self, tensor: Any) -> Tensor:
        """Sharded as ``tensor`` is, or else whole and in host memory."""
        if is_sharded(tensor) and tensor.shape == self.shape:
            return self.into(torch.empty_like(tensor.detach(), dtype=self.dtype))
        return self.whole()


def in_file(saved: store.Saved, file: str) -> dict[str, StoredTensor]:
    fill = shards.reader_of_file(saved, file)
    return {key: StoredTensor(fill, key, *form) for key, form in weight_files.forms(saved.file(file)).items()}


class ShardReader:
    """Decodes what stands for a tensor among the shards.

    Args:
        live: The tensors of the run. A saved DTensor that nothing else gives a place is laid out as one of those.
        home: The device of the run.
    """

    def __init__(self, saved: store.Saved, live: Iterable[Any] = (), home: torch.device = devices.CPU) -> None:
        self._fill = shards.reader_of(saved)
        self._home = home
        sharded = list(filter(is_sharded, live))
        self._by_layout = {layout_of(tensor): tensor for tensor in sharded}
        self._by_shape = {tensor.shape: tensor for tensor in sharded}

    def later(self, reference: tuple[Any, ...]) -> StoredTensor:
        return StoredTensor(self._fill, *reference)

    def now(self, reference: tuple[Any, ...]) -> Tensor:
        return self._placed(self.later(reference), None)

    def state_for(self, state: Any, parameter: Tensor | None) -> Any:
        """What an optimizer keeps for a parameter, laid out as that is."""
        return map_leaves(lambda x: self._placed(x, parameter) if isinstance(x, StoredTensor) else x, state)

    def _placed(self, stored: StoredTensor, parameter: Any) -> Tensor:
        if parameter is not None and is_dense(parameter) and parameter.shape == stored.shape and stored.shape:
            return stored.into(torch.empty_like(parameter.detach(), dtype=stored.dtype))
        if stored.layout in (ON_THE_HOST, ON_THE_DEVICE):
            return stored.whole(devices.CPU if stored.layout == ON_THE_HOST else self._home)
        if (model := self._by_layout.get(stored.layout)) is not None:
            return stored.into(_empty(stored, model.device_mesh, model.placements))
        if is_sharded(parameter):
            return stored.into(_empty(stored, parameter.device_mesh, None))
        if parameter is None and stored.shape in self._by_shape:
            return stored.like(self._by_shape[stored.shape])
        return stored.whole(self._home)


def _empty(stored: StoredTensor, mesh: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import empty

    return empty(stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=placements)

"""A pytest plugin under which ``torch_private.py`` finds none of torch's private names, and tests of what it then does.

torch needs its names, so they are changed where we use them.
"""

import importlib.machinery
import re

import pytest
import torch
from torch import nn

_THEIRS = re.compile(r"""(?<=[."])_(?!_|getframe)\w+|(?<=")next_id|profile_hook_step""")
_get_code = importlib.machinery.SourceFileLoader.get_code


def _get_renamed_code(loader, name):
    if name != "torchsteps.support.torch_private":
        return _get_code(loader, name)
    return compile(_THEIRS.sub(r"\g<0>_gone", loader.get_source(name)), loader.path, "exec")


importlib.machinery.SourceFileLoader.get_code = _get_renamed_code

from torchsteps.support import torch_private  # noqa: E402


def test_the_fallbacks_are_in_use():
    assert torch_private.profiler_enabled is None and torch_private.set_grad_enabled is torch.set_grad_enabled
    assert torch_private.may_have_hooks(nn.Identity())
    assert nn.BatchNorm2d in torch_private.BATCH_NORMS and nn.Dropout2d in torch_private.DROPOUTS


def test_children_and_buffers():
    module, child = nn.BatchNorm1d(2, affine=False), nn.Sequential(nn.ReLU())
    module.first = module.second = child
    module.register_module("no_module", None)
    module.register_buffer("late", None)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert torch_private.children(module) == {"first": child, "second": child}
    assert torch_private.buffers(module).keys() == module._buffers.keys() and module.late is None
    assert set(torch_private.unsaved_buffers(module)) == {"cache"}


def test_the_module_inside_a_compiled_one():
    module = nn.Linear(2, 2)
    assert torch_private.compiled_module(torch.compile(module)) is module
    assert torch_private.compiled_module(nn.Sequential(module)) is None


def test_a_change_in_place_is_noticed():
    tensor = torch.zeros(3, 2).T
    before = torch_private.version(tensor)
    assert torch_private.version(tensor) == before != torch_private.version(tensor.add_(1))


def test_only_a_plain_loader_is_trusted():
    class Own(torch.utils.data.DataLoader):
        pass

    assert torch_private.has_plain_iterator(torch.utils.data.DataLoader([0]))
    assert not torch_private.has_plain_iterator(Own([0]))


def test_the_store_of_a_process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        store = torch_private.shared_store(torch.distributed.new_group())
        assert [store.compare_set("key", "", word) for word in ("first", "second")] == [b"first"] * 2
    finally:
        torch.distributed.destroy_process_group()


def test_collective_calls_are_seen():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    seen, value = [], torch.ones(1)
    try:
        with torch_private.before_collectives(lambda name, arguments: seen.append((name, arguments["tensor"]))):
            torch.distributed.all_reduce(value)
        torch.distributed.all_reduce(value)
    finally:
        torch.distributed.destroy_process_group()
    assert seen == [("all_reduce", value)]


def test_state_that_is_missing_is_refused():
    import torchsteps as ts

    optimize = ts.Optimize(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    with pytest.raises(RuntimeError, match="optimizers/0"):
        optimize.load_state_dict({"_extra_state": optimize.get_extra_state()})

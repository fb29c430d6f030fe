"""The short ways give way to whatever needs the wrappers of torch, and each private name is there."""

from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchsteps as ts
from tests.resuming import simple, unbroken
from torchsteps.support import torch_private, torch_private_ranks


def test_optimizer_hooks_see_every_step():
    for register in (
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ):
        run, _ = simple()
        calls = []
        with register(run[1].optimizer, lambda *args, calls=calls: calls.append(1)):
            run.run(verbose=False)
        assert len(calls) == 12


def test_a_profiler_sees_every_step():
    with torch.profiler.profile() as profile:
        unbroken(simple)
    assert sum(event.name == "Optimizer.step#Adam.step" for event in profile.events()) == 12


def test_a_torch_function_mode_sees_every_backward():
    calls = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    with Watch():
        unbroken(simple)
    assert calls.count(torch.Tensor.backward) == 12


def test_changing_a_gradient_in_place_does_not_reach_the_next_backward():
    for _ in range(3):
        weight = torch.ones((), requires_grad=True)
        loss = weight + 0
        loss.register_hook(lambda gradient: gradient.mul_(2))
        torch_private.backward(loss)
        assert weight.grad == 2
        weight.grad.zero_()


def test_every_private_name_is_there():
    """Those that are looked up only in a call. The others are there if the file can be imported."""
    module, tensor = nn.BatchNorm1d(2), torch.ones(2, requires_grad=True)
    module.register_buffer("cache", None, persistent=False)
    module.child = nn.Identity()
    assert not torch_private.may_have_hooks(module)
    module.register_forward_pre_hook(print)
    assert torch_private.may_have_hooks(module)
    assert torch_private.children(module) == {"child": module.child}
    assert "cache" in torch_private.buffers(module) and set(torch_private.unsaved_buffers(module)) == {"cache"}
    with nn.modules.module.register_module_forward_hook(print):
        assert any(print in table.values() for table in torch_private.global_hooks())

    torch_private.make_gradient_hook_tables(tensor)
    assert torch_private.gradient_hook_tables(tensor) == {"gradient": {}, "accumulated": {}}
    tensor.register_hook(print)
    assert not torch_private.acts_on_gradient(tensor)
    tensor.register_post_accumulate_grad_hook(repr)
    assert torch_private.acts_on_gradient(tensor) and torch_private.gradient_hooks(tensor) == [print, repr]
    marked = torch.ones(1).as_subclass(type("Marked", (torch.Tensor,), {}))
    with torch_private.without_subclass_code():
        assert type(marked + 1) is torch.Tensor
    assert torch_private.version(torch.ones(1).add_(1)) == 1
    assert torch_private.gives_scalar(tensor.sum().grad_fn) and not torch_private.gives_scalar((2 * tensor).grad_fn)
    assert torch_private.gives_scalar(Same.apply(tensor.sum()).grad_fn)

    batches = getattr(torch.utils.data.DataLoader(ts.Shuffled([1])), torch_private.MAKES_ITERATOR)()
    assert list(torch_private.stream_in_process(batches)) == [1] and not torch_private.fetcher_in_process(batches).ended
    assert torch_private.fetcher([4, 5], True, sum, drop_last=False).fetch([0, 1]) == 9
    assert callable(torch.utils.data._utils.signal_handling._set_SIGCHLD_handler)
    assert torch_private.home_of_kernel("mse_loss").mse_loss and torch_private.home_of_kernel("kl_div") is torch
    assert torch_private.arguments_of("mse_loss") == ("self", "target", "reduction")
    assert torch_private.written_by(torch.ops.aten.add_.Tensor, ("first", "second"), {}) == ["first"]
    add = torch_private.interpreted(["a"], [(torch.ops.aten.add.Tensor, ("a", "a"), {}, "b")], ["b"])
    assert add(torch.ones(()))[0] == 2

    optimizer = torch.optim.SGD([tensor])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert torch_private.skips_step_wrapper(optimizer)
    delattr(optimizer, torch_private.STEPPED), optimizer.step()
    assert getattr(optimizer, torch_private.STEPPED)


class Same(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()


def test_the_private_names_of_the_compiler_are_there():
    seen = []

    def inner(x):
        return x + torch_private.is_compiling_a_region()

    def outer(x):
        return inner(x), torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)

    def backend(graph, inputs):
        seen.append(torch_private.has_compiled())
        return graph

    assert torch.compile(outer, backend=backend, fullgraph=True)(torch.zeros((), requires_grad=True)) == (0, 1)
    assert seen == [True]
    module = nn.Linear(2, 2)
    assert torch_private.compiled_module(torch.compile(module, backend="eager")) is module
    assert torch_private.compiled_module(nn.Sequential(module)) is None
    torch_private.mark_static([module.weight])


def test_the_compiler_gets_its_rules_back_in_whatever_order_its_users_leave():
    from torch._dynamo import trace_rules

    functions, before = [nn.functional.mse_loss, unbroken], dict(trace_rules.get_torch_obj_rule_map())
    first, second = ExitStack(), ExitStack()
    for stack in (first, second):
        stack.enter_context(torch_private.compiler_looking_into(functions))
    first.close()
    assert {trace_rules.get_torch_obj_rule_map()[item] for item in functions} == {trace_rules.UserFunctionVariable}
    second.close()
    assert trace_rules.get_torch_obj_rule_map() == before


def test_collective_calls_are_seen_until_each_watch_leaves():
    timeout, seen, value = timedelta(seconds=77), [], torch.ones(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        assert torch_private_ranks.group_timeout(dist.group.WORLD, None) == timeout
        assert torch_private_ranks.shared_store().compare_set("key", "", "word") == b"word"
        stacks = [ExitStack(), ExitStack()]
        for number, stack in enumerate(stacks):
            stack.enter_context(
                torch_private_ranks.before_collectives(
                    lambda name, given, n=number: seen.append((n, name, given["tensor"]))
                )
            )
        for stack in stacks:
            stack.close()
            dist.all_reduce(value)
    finally:
        dist.destroy_process_group()
    assert seen == [(1, "all_reduce", value)]

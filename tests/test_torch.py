"""torch's private API does what `tensorlink._torch` relies on."""

import contextlib
import os
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tensorlink import _torch
from tensorlink._torch import parallel, replay, scalers
from tensorlink._torch.compiled_draws import compiling_for_default_generators

from .support.helpers import in_background, in_processes


def test_a_function_outside_graphs_is_not_traced():
    @_torch.outside_graphs
    def is_traced():
        return torch.compiler.is_compiling()

    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(())) == 0


def test_the_compiler_is_seen_on_its_own_thread_only():
    seen = []

    def backend(graph, inputs):
        seen.extend([_torch.is_compiling_here(), in_background(_torch.is_compiling_here).result()])
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(()))
    assert [*seen, _torch.is_compiling_here()] == [True, False, False]


def test_modes_that_threads_leave_out_of_turn_leave_no_flag_behind():
    first, second = _torch.ThreadDispatchMode(), _torch.ThreadDispatchMode()
    with ThreadPoolExecutor(1) as other_thread:
        with first:
            assert _torch.active_dispatch_modes() == [first]
            other_thread.submit(second.__enter__).result()
        other_thread.submit(second.__exit__).result()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode(include_infra_modes=False)


def test_a_mode_can_be_entered_beneath_others():
    outer, late, inner = (_torch.TorchDispatchMode() for _ in range(3))
    with outer, contextlib.ExitStack() as stack:
        with inner:
            stack.enter_context(_torch.mode_at_depth(late, 1))
            assert _torch.active_dispatch_modes() == [outer, late, inner]
        assert _torch.active_dispatch_modes() == [outer, late]
    assert _torch.active_dispatch_modes() == []


def test_a_pass_toward_chosen_inputs_returns_their_gradients_and_accumulates_nothing():
    used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    gradients = _torch.run_toward(3 * used, torch.ones(2), [used, torch.autograd.graph.get_gradient_edge(unused)])
    torch.testing.assert_close([*gradients, used.grad], [torch.full((2,), 3.0), None, None])


def test_the_operators_of_a_compiled_checkpoint_repeat_a_draw():
    from torch._prims import rng_prims

    save, restore = (getattr(rng_prims, name) for name in (_torch.SAVES_RANDOM_STATE, _torch.RESTORES_RANDOM_STATE))
    assert (save.__name__, restore.__name__) == (_torch.SAVES_RANDOM_STATE, _torch.RESTORES_RANDOM_STATE)
    state, drawn = save(torch.ops.aten.rand_like.default, torch.ones(9))
    assert torch.equal(drawn, restore(state, torch.ops.aten.rand_like.default, torch.ones(9)))


def test_threads_that_compile_for_default_generators_may_finish_in_any_order():
    def is_graph_safe():
        return torch._functorch.config.graphsafe_rng_functionalization

    theirs = compiling_for_default_generators()
    with ThreadPoolExecutor(1) as other_thread:
        with compiling_for_default_generators():
            other_thread.submit(theirs.__enter__).result()
        assert not other_thread.submit(is_graph_safe).result()
        other_thread.submit(theirs.__exit__, None, None, None).result()
        assert is_graph_safe() and other_thread.submit(is_graph_safe).result()


def test_a_mode_that_has_been_silenced_can_be_renewed():
    seen = []

    class Watching(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with contextlib.ExitStack() as stack:
        with torch._C._PreserveDispatchKeyGuard():
            stack.enter_context(_torch.mode_at_depth(Watching(), 0))
        torch.zeros(1)
        _torch.renew_dispatch_modes()
        torch.ones(1)
    assert seen == [torch.ops.aten.ones.default]


def test_a_span_is_recorded_only_under_the_profiler():
    with _torch.span("send", pytest.fail):
        pass
    with torch.profiler.profile() as trace, _torch.span("send", lambda: "k"):
        pass
    assert "tensorlink.send k" in [event.name for event in trace.events()]


def test_the_recompile_limits_can_be_lifted():
    before = torch._dynamo.config.recompile_limit
    with _torch.without_recompile_limits():
        assert torch._dynamo.config.recompile_limit > 1000 * before


def test_a_backward_pass_is_recognised():
    seen = []
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(_torch.in_backward_pass()))
    x.backward()
    assert seen == [True]
    assert not _torch.in_backward_pass()


def test_a_node_can_be_put_ahead_of_newer_ones():
    order = []
    x = torch.ones((), requires_grad=True)
    older = x * 2
    newer = x * 3
    older.register_hook(lambda _: order.append("older"))
    newer.register_hook(lambda _: order.append("newer"))
    _torch.run_first(older.grad_fn)
    (older + newer).backward()
    assert order == ["older", "newer"]


def test_a_pass_tells_whether_it_keeps_the_graph_and_which_nodes_it_runs():
    x, other = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    y, node, seen = x + other, torch.autograd.graph.get_gradient_edge(other).node, []
    y.register_hook(lambda _: seen.append((_torch.keeps_graph(), _torch.will_run(node))))
    _torch.backward_from_edges([y], [torch.ones(())], retain_graph=True, inputs=(x,))
    y.backward()
    assert seen == [(True, False), (False, True)]


def test_the_version_counts_changes_in_place_and_can_be_set():
    tensor = torch.zeros(1).add_(1).add_(1)
    assert _torch.version_of(tensor) == 2
    _torch.set_version(tensor, 1)
    assert _torch.version_of(tensor) == 1


def test_an_uncoalesced_sparse_tensor_shows_its_parts():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in _torch.sparse_parts(sparse)] == [[[1, 1]], [2, 3]]


def test_tensors_without_memory_of_their_own_are_told_apart():
    plain = torch.ones(2)
    fake = FakeTensorMode().from_tensor(plain)
    zero = torch._efficientzerotensor(2)
    kinds = [_torch.is_fake, _torch.is_wrapper_subclass, _torch.is_zero_tensor, _torch.is_transformed]
    assert [is_kind(fake) for is_kind in kinds] == [True, True, False, False]
    assert [is_kind(zero) for is_kind in kinds] == [False, False, True, False]
    assert _torch.has_own_memory(nn.Parameter(plain))
    assert torch.vmap(lambda x: x * _torch.is_transformed(x))(plain).all()


def test_a_tangent_is_seen():
    plain = torch.ones(2)
    with torch.autograd.forward_ad.dual_level():
        assert _torch.has_tangent(torch.autograd.forward_ad.make_dual(plain, plain))
        assert not _torch.has_tangent(plain)


def test_a_plain_call_escapes_modes():
    with FakeTensorMode():
        assert type(_torch.plainly(torch.ones, 2)) is torch.Tensor
        assert _torch.is_fake(torch.ones(2))


def test_a_state_dict_carries_its_versions():
    state = nn.BatchNorm1d(1).state_dict()
    assert _torch.state_dict_metadata(state) == {"": {"version": 2}}
    assert _torch.state_dict_metadata(_torch.with_state_dict_metadata(state, "other")) == "other"


def test_a_buffer_can_be_swapped():
    norm = nn.BatchNorm1d(1)
    _torch.buffer_slots(norm)["running_mean"] = other = torch.ones(1)
    assert norm.running_mean is other


def test_an_operator_names_its_arguments():
    arguments = _torch.arguments_of(torch.ops.aten.bernoulli.default)
    assert [(each.name, each.default_value) for each in arguments] == [("self", None), ("generator", None)]
    assert _torch.named_arguments(torch.ops.aten.add.Tensor, [1], {"other": 2}) == {"self": 1, "other": 2, "alpha": 1}


def test_a_scaler_can_be_shown_an_overflow_and_can_step_without_gradients():
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    witness = scaler.scale(torch.zeros(()))
    witness.grad = torch.tensor(torch.inf)
    scalers.check_for_overflow(scaler, types.SimpleNamespace(param_groups=[{"params": [witness]}]))
    scalers.allow_steps_without_gradients(scaler)
    scaler.step(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    scaler.update()
    assert scaler.get_scale() == 2


def test_pytrees_and_dispatch_modes():
    seen = []

    class Mode(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    value = {"a": [torch.ones(1), 2]}
    with Mode() as mode:
        assert _torch.active_dispatch_modes() == [mode]
        negated = _torch.pytree.tree_map_only(torch.Tensor, torch.neg, value)
    assert negated == {"a": [-1, 2]}
    assert seen == [torch.ops.aten.neg.default]


def test_a_node_can_be_run_by_hand_and_the_pass_taken_up_below_it():
    bias = torch.zeros(2, requires_grad=True)
    node = (torch.ones(3, 2) + bias).grad_fn
    _, broadcast = _torch.run_node(node, [torch.ones(3, 2)])
    _torch.backward_from_edges([torch.autograd.graph.get_gradient_edge(bias)], [broadcast])
    assert bias.grad.tolist() == [3, 3]
    assert _torch.run_node((-bias).grad_fn, [torch.ones(())]) == (-1,)


def test_autocast_is_seen():
    with torch.autocast("cpu"):
        assert _torch.is_autocast_on()
    assert not _torch.is_autocast_on()


def test_a_node_shows_its_hooks_and_what_it_has_saved_outside_a_checkpoint():
    x = torch.ones((), requires_grad=True)
    node = (x / 3).grad_fn
    assert (_torch.saved_in(node, "other"), _torch.saved_in(node, "target")) == (3, None)
    assert _torch.saved_in(checkpoint(torch.exp, x, use_reentrant=False).grad_fn, "result") is None
    assert [_torch.has_hooks(node), _torch.has_hooks(node)] == [False, False]
    node.register_hook(print)
    assert _torch.has_hooks(node)


def collectives_of_one_rank(client):
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    pending = collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
    assert type(pending) is not torch.Tensor
    assert type(parallel.awaited(pending)) is torch.Tensor

    module = fully_shard(nn.Linear(1, 1), mesh=dist.init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    assert parallel.fsdp_process_groups(module) == [dist.group.WORLD]
    assert parallel.takes_cpu_tensors(dist.group.WORLD)
    assert parallel.store_of(dist.group.WORLD).add("count", 2) == 2
    sharded = module.bias
    with parallel.fsdp_held_back([module]):
        for _ in range(2):
            module(torch.ones(1, 1)).sum().backward()
        assert module.bias is not sharded
    assert sharded.grad is None
    parallel.finish_fsdp_backward([module])
    assert module.bias is sharded
    assert sharded.grad.to_local() == 2

    wrapper = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(1))
    wrapper(torch.randn(2, 1)).sum().backward()
    parallel.prepare_ddp_forward(wrapper)
    assert not wrapper.will_sync_module_buffers()
    assert not wrapper.reducer._rebuild_buckets()
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_collective_can_be_awaited_and_fsdp_held_back():
    in_processes(collectives_of_one_rank)


def test_a_modules_slots_hooks_and_compiled_state():
    inner = nn.Linear(1, 1, bias=False)
    twice = nn.Sequential(inner, inner)
    assert list(_torch.child_slots(twice)) == ["0", "1"]
    assert _torch.parameter_slots(inner) == {"weight": inner.weight, "bias": None}
    assert not replay.forward_hooks(inner) and not replay.has_global_forward_hooks()
    number = replay.next_hook_number()
    inner.register_forward_pre_hook(hook := lambda *_: None, with_kwargs=True)
    assert replay.forward_hooks(inner) == [(number, hook, True, True)]
    assert vars(twice)[replay.CHILDREN]["0"] is inner and vars(twice)[replay.BUFFERS] == {}
    assert not _torch.is_compiled(inner)
    _torch.wrap_call(inner, lambda forward: lambda x: "wrapped")
    assert inner(None) == "wrapped"


@pytest.mark.slow
def test_compiled_modules_are_recognised_and_wrapped_from_outside():
    module = nn.Identity()
    assert _torch.is_compiled(torch.compile(module, backend="eager"))
    module.compile(backend="eager")
    assert _torch.is_compiled(module)
    _torch.wrap_call(module, lambda call: lambda x: torch.compiler.is_compiling())
    assert module(None) is False


def test_pytree_gives_its_functions_for_a_node_and_none_for_a_constant():
    flatten, unflatten = _torch.pytree_functions(torch.return_types.max)
    result = torch.ones(2).max(0)
    assert unflatten(*flatten(result)) == result
    constant = type("Constant", (), {"__eq__": lambda *_: True, "__hash__": lambda _: 0})
    _torch.pytree.register_constant(constant)
    assert _torch.pytree_functions(constant) is _torch.pytree_functions(object) is None


def test_a_tensorclass_is_taken_apart_and_put_together():
    tensordict = pytest.importorskip("tensordict")
    inside, others = _torch.tensorclass_parts(tensordict.NonTensorData("text"))
    assert _torch.tensorclass_from_parts(tensordict.NonTensorData, inside, others).data == "text"
    assert _torch.unchecked_tensordict(type(inside), {"x": torch.ones(0)}, batch_size=torch.Size([2])).shape == (2,)


def test_a_function_mode_can_be_left_for_a_while():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    with Counting() as mode:
        with _torch.set_aside(mode):
            torch.ones(1)
        with _torch.without_torch_function():
            torch.ones(1)
        torch.ones(1)
    assert mode.calls == 1


def test_custom_functions_and_saved_tensor_hooks_are_noticed():
    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return _torch.inside_custom_function()

    assert Look.apply()
    with torch.inference_mode():
        assert not _torch.inside_custom_function()
    assert _torch.saved_tensors_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert _torch.saved_tensors_hook() is abs


def test_a_tensor_that_only_autograd_keeps_is_not_held_by_python():
    leaf = torch.ones(1, requires_grad=True)
    held = [leaf * 2]
    held[0].register_hook(lambda gradient: 3 * gradient)
    reference = weakref.ref(held[0])
    assert replay.held_by_python(reference) is held[0]
    result = held[0].square()
    assert replay.held_by_python(reference) is held[0] and held[0].grad_fn is not None
    held.clear()
    assert replay.held_by_python(reference) is None
    result.backward()
    assert leaf.grad == 24


def test_a_tensors_history_passes_to_a_new_object():
    old = torch.ones(1, requires_grad=True) * 2
    node, heir = old.grad_fn, replay.take_history(old)
    assert heir.grad_fn is node and old.grad_fn is None
    heir.add_(1)
    assert old == 3 and _torch.version_of(old) == 1


def test_a_function_is_applied_as_by_its_own_apply():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    _torch.applier(Double)(x).backward()
    assert x.grad == 2
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.vmap(lambda row: _torch.applier(Double)(row))(torch.ones(2))


def test_a_version_is_incremented():
    _torch.increment_versions((x := torch.ones(2),))
    assert _torch.version_of(x) == 1


def test_a_dual_level_is_seen():
    with torch.autograd.forward_ad.dual_level():
        assert _torch.in_dual_level()
    assert not _torch.in_dual_level()

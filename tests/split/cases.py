"""Models that a split could get wrong in silence: those that must come out right, and those to be refused."""

import collections
import dataclasses
import random
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .support import WIDTH, Block, Net, in_turn

RIGHT, REFUSED = {}, {}
SIDE_OUTPUTS = []


def make(function, members):
    """`prepare` among the members is a function that finishes the model."""
    net = Net(function, **{name: each for name, each in members.items() if name != "prepare"})
    members.get("prepare", id)(net)
    return net


def right(**members):
    return lambda function: RIGHT.setdefault(function.__name__, lambda: make(function, members))


def refused(text, **members):
    return lambda function: REFUSED.setdefault(function.__name__, (lambda: make(function, members), text))


def after(function):
    """A kind of block that goes on with `function(self, its result, its other arguments)`."""

    class Then(Block):
        def __init__(self):
            super().__init__()
            self.count, self.log, self.notes = 0, [], types.SimpleNamespace()

        def forward(self, x, *others):
            return function(self, super().forward(x), *others)

    return Then


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@dataclasses.dataclass
class Record:
    value: torch.Tensor
    pair: tuple


Pair = collections.namedtuple("Pair", "scale name")


@right()
def a_branch_on_an_earlier_stages_value(net, x):
    x = net.blocks[0](x)
    is_even, scale = bool((x > 0).sum() % 2), x.abs().max().item()
    x = net.blocks[1](x[x[:, 0] >= x[:, 0].median()])
    return net.blocks[3](net.blocks[2](x) if is_even else x / scale) * scale


@right()
def a_return_before_the_last_stage(net, x):
    return net.blocks[0](x) if len(x) == 3 else in_turn(net, x)


@right()
def changes_in_place(net, x):
    total = torch.zeros_like(x)
    for block in net.blocks:
        x = block(x)
        x[:, 0] = 0
        total += x.mul_(0.5)
    return total


@right()
def a_mode_that_spans_a_cut(net, x):
    with torch.no_grad():
        x = net.blocks[1](net.blocks[0](x))
    return net.blocks[3](net.blocks[2](x))


@right()
def a_hook_on_a_tensor(net, x):
    first = net.blocks[0](x)
    if first.requires_grad:
        first.register_hook(lambda gradient: 3 * gradient)
    return first + net.blocks[3](net.blocks[2](net.blocks[1](first)))


@right()
def a_custom_function(net, x):
    for block in net.blocks:
        x = Reverse.apply(block(x))
    return x


@right()
def a_checkpoint_for_each_block(net, x):
    for block in net.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


@right()
def an_earlier_stages_weight(net, x):
    return in_turn(net, x) @ net.blocks[0].linear.weight


@right()
def a_later_stages_weight(net, x):
    return in_turn(net, x @ net.blocks[3].linear.weight.to(net.blocks[3].linear.weight.device))


@right()
def data_that_flows_back(net, x):
    return in_turn(net, in_turn(net, x))


@right(norm=nn.LayerNorm(WIDTH), scale=nn.Parameter(torch.rand(WIDTH)))
def members_that_every_stage_uses(net, x):
    for block in net.blocks:
        x = net.norm(block(x)) * net.scale
    return x


@right(block=after(lambda self, x: setattr(self, "penalty", x.detach().sum()) or x))
def an_attribute(net, x):
    return in_turn(net, x) + sum(block.penalty for block in net.blocks)


@right(block=after(lambda self, x: setattr(self.notes, "mean", x.mean()) or x))
def an_attribute_of_an_attribute(net, x):
    return in_turn(net, x) + sum(block.notes.mean for block in net.blocks)


@right(block=after(lambda self, x: self.log.append(x.mean().item()) or x))
def a_list_in_an_attribute(net, x):
    return in_turn(net, x) * sum(net.blocks[0].log)


@right(block=after(lambda self, x, found: found.append(x.mean()) or x))
def a_list_in_an_argument(net, x):
    found = []
    for block in net.blocks:
        x = block(x, found)
    return x + torch.stack(found).sum()


@right()
def a_hook_inside_a_block(net, x):
    found = []
    hooks = [block.linear.register_forward_hook(lambda _, __, y: found.append(y)) for block in net.blocks]
    try:
        return in_turn(net, x) + sum(found)
    finally:
        for hook in hooks:
            hook.remove()


@right(block=after(lambda self, x: Record(x, Pair(2, "a"))))
def records(net, x):
    for block in net.blocks:
        record = block(x)
        x = record.value / record.pair.scale
    return x


class Lazy(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", None, persistent=False)

    def forward(self, x):
        self.last = x.detach().mean()
        return super().forward(x)


@right(block=Lazy)
def an_attribute_that_is_an_empty_buffer(net, x):
    return in_turn(net, x) + sum(block.last for block in net.blocks if block.last is not None)


@right(block=after(lambda self, x, net: setattr(net, "total", net.total + x.mean()) or x))
def an_attribute_of_the_model(net, x):
    net.total = 0
    for block in net.blocks:
        x = block(x, net)
    return x + net.total


@refused(r"the model uses the .* of an object")
def a_backward_hook(net, x):
    hooks = [block.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],)) for block in net.blocks]
    try:
        return in_turn(net, x)
    finally:
        for hook in hooks:
            hook.remove()


@right(calls=0)
def a_counter_at_the_top(net, x):
    net.calls += 1
    return in_turn(net, x) * net.calls


@right(mean=nn.Buffer(torch.zeros(())))
def a_buffer_that_one_stage_changes(net, x):
    x = in_turn(net, x)
    return x - net.mean.lerp_(x.detach().mean(), 0.5)


@refused(
    r"'blocks.0' changes the global variable 'SIDE_OUTPUTS'", block=after(lambda _, x: SIDE_OUTPUTS.append(x) or x)
)
def a_global_list(net, x):
    return in_turn(net, x)


@refused(r"'blocks.2' .* the variable 'scale'")
def pythons_random_numbers(net, x):
    scale = random.random()
    return in_turn(net, x) * scale


@refused(r"the model .* 'mul' got other arguments", calls=1)
def a_counter_at_the_bottom(net, x):
    x = in_turn(net, x * net.calls)
    net.calls += 1
    return x


@refused(r"the model .* 'add' got other arguments", memory=torch.zeros(WIDTH))
def a_state_that_flows_back(net, x):
    x = in_turn(net, x + net.memory)
    net.memory = x[0].detach()
    return x


@refused(r"'blocks.0' .* its attributes", block=after(lambda self, x: x + self.count))
def an_attribute_that_flows_back(net, x):
    x = in_turn(net, x)
    net.blocks[0].count += 1
    return x


@refused(r"changes 'memory' on stage \d, and stage 0", memory=nn.Buffer(torch.zeros(WIDTH)))
def a_buffer_that_flows_back(net, x):
    x = in_turn(net, x + net.memory)
    net.memory.copy_(x[0].detach())
    return x


@refused(r"changes 'norm.running_mean'", norm=nn.BatchNorm1d(WIDTH))
def a_batch_norm_on_two_stages(net, x):
    return net.norm(in_turn(net, net.norm(x)))


@right(total=torch.zeros(()))
def a_counter_that_is_a_plain_tensor(net, x):
    net.total.add_(1)
    return in_turn(net, x) * net.total


@refused(r"'blocks.\d' is inside a checkpoint")
def a_checkpoint_over_a_cut(net, x):
    return checkpoint(in_turn, net, x, use_reentrant=False)


@refused(r"'blocks.\d' is inside a checkpoint")
def a_reentrant_checkpoint_at_a_cut(net, x):
    x = net.blocks[0](x)
    for block in net.blocks[1:]:
        x = checkpoint(block, x, use_reentrant=True)
    return x


@refused(r"the model changes a tensor in place.*'blocks.\d'")
def a_view_changed_after_a_cut(net, x):
    x = net.blocks[0](x)
    column = x[:, 0]
    y = net.blocks[3](net.blocks[2](net.blocks[1](x.clone())))
    column.zero_()
    return x + y


@right(table=nn.Buffer(torch.ones(2, WIDTH)), plain=torch.ones(2, WIDTH))
def views_that_are_only_read(net, x):
    row, other = net.table[0], net.plain[1]
    for block in net.blocks:
        x = block(x.clone()).add_(row).add_(other)
    return x


@refused(r"a view of 'table' crosses a cut", table=nn.Buffer(torch.ones(2, WIDTH)))
def a_buffer_changed_through_a_view(net, x):
    row = net.table[0]
    x = in_turn(net, x)
    row.add_(1)
    return x + net.table[0]


@refused(r"a view of a tensor that the model keeps", table=torch.ones(2, WIDTH))
def a_plain_tensor_changed_through_a_view(net, x):
    row = net.table[0]
    x = in_turn(net, x)
    row.add_(1)
    return x + net.table[0]


@refused(r"a view of a tensor that the model keeps", table=torch.ones(2, WIDTH))
def a_plain_tensor_changed_under_a_view(net, x):
    row = net.table[0]
    x = in_turn(net, x)
    net.table.add_(1)
    return x + row


@right()
def a_generator_on_one_side_of_a_cut(net, x):
    return in_turn(net, x + torch.randn(x.shape, generator=torch.Generator().manual_seed(1)))


@right()
def a_generator_on_both_sides_of_a_cut(net, x):
    generator = torch.Generator().manual_seed(1)
    for block in net.blocks:
        x = block(x) + torch.randn(x.shape, generator=generator)
    return x


@refused(r"'blocks.0' returns a generator", block=after(lambda _, x: (each for each in [x])))
def a_result_that_is_no_data(net, x):
    for block in net.blocks:
        (x,) = block(x)
    return x


@refused(r"'blocks.0' returns a Tensor .* with attributes", block=after(lambda _, x: setattr(x, "scale", 2) or x))
def a_note_on_a_tensor(net, x):
    first = net.blocks[0](x)
    return in_turn(net, first) * getattr(first, "scale", 1)


@refused(r"the model takes a gradient")
def a_gradient_penalty(net, x):
    y = x + in_turn(net, x.requires_grad_())
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def sharing(make_shared):
    def prepare(net):
        net.shared = [make_shared(net)]
        for block in net.blocks:
            block.shared = net.shared

    return prepare


def scale_from_the_first(self, x):
    if self.count == 0:
        self.shared[0].scale = x.detach().abs().mean().item()
    return x * self.shared[0].scale


def numbered(prepare):
    return lambda net: [prepare(net), *(setattr(block, "count", n) for n, block in enumerate(net.blocks))]


@right(block=after(scale_from_the_first), prepare=numbered(sharing(lambda net: net.blocks[3].linear)))
def an_attribute_of_a_module_in_a_private_list(net, x):
    return in_turn(net, x)


@right(block=after(scale_from_the_first), prepare=numbered(sharing(lambda _: torch.distributions.AbsTransform())))
def an_attribute_of_an_object_of_torch(net, x):
    return in_turn(net, x)


def scale_for_the_first(self, x):
    if self.count == 3:
        self.shared[0].scale = x.detach().abs().mean().item()
    return x * getattr(self.shared[0], "scale", 1)


@refused(
    r"'blocks.0' .* its attributes", block=after(scale_for_the_first), prepare=numbered(sharing(lambda _: nn.ReLU()))
)
def a_private_module_that_flows_back(net, x):
    return in_turn(net, x)


@right(block=after(lambda self, x, net: net.found.append(x.mean()) or x))
def a_list_in_an_attribute_of_the_model(net, x):
    net.found = []
    for block in net.blocks:
        x = block(x, net)
    return x + sum(net.found)


def with_tensors(net):
    for block in net.blocks:
        block.table = torch.ones(WIDTH)


@right(block=after(lambda self, x: x + self.table.add_(1)), prepare=with_tensors)
def a_tensor_attribute_that_a_unit_changes_in_place(net, x):
    return in_turn(net, x) + net.blocks[0].table


@refused(
    r"'blocks.0' .* its attributes", block=after(lambda self, x: (x + self.table, self.table)), prepare=with_tensors
)
def a_returned_attribute_changed_after_a_cut(net, x):
    x, table = net.blocks[0](x)
    for block in net.blocks[1:]:
        x, _ = block(x)
    table.add_(1)
    return x


@refused(r"a NumPy array .* crosses a cut")
def a_tensor_changed_under_an_array(net, x):
    first = net.blocks[0](x).detach()
    array = first.numpy()
    x = in_turn(net, x)
    first.add_(1)
    return x * float(array.sum())


@right()
def an_array_that_is_only_read(net, x):
    first = net.blocks[0](x).detach()
    array = first.numpy()
    return in_turn(net, x) * float(array.sum()) + first


def noisy(self, x):
    return x + torch.randn(x.shape, generator=self.shared[0])


@refused(r"draws from one torch.Generator", block=after(noisy), prepare=sharing(lambda _: torch.Generator()))
def a_generator_that_the_units_keep(net, x):
    return in_turn(net, x)


def hook_itself(self, x):
    if not self.count:
        self.count = 1
        self.linear.register_forward_hook(lambda _, __, y: 2 * y)
    return x


@right(block=after(hook_itself))
def a_hook_and_an_attribute_that_a_unit_adds(net, x):
    return in_turn(net, x)


def hook_another(self, x):
    self.shared[0].register_forward_hook(lambda _, __, y: 2 * y)
    return x


@refused(
    r"'blocks.0' registers a hook on 'blocks.3.linear'",
    block=after(hook_another),
    prepare=sharing(lambda net: net.blocks[3].linear),
)
def a_hook_on_a_later_unit(net, x):
    return in_turn(net, x)


@right(mean=nn.Buffer(torch.zeros(WIDTH)))
def a_buffer_that_is_replaced_at_a_cut(net, x):
    x = net.blocks[2](net.blocks[1](net.blocks[0](x)))
    net.mean = 0.9 * net.mean + 0.1 * x.detach().mean(0)
    return net.blocks[3](sum([x * 1, x * 2, x * 3]) - net.mean)


@right()
def a_tensor_in_the_place_of_a_number(net, x):
    count = (net.blocks[0](x) < 9).sum() // len(x)
    return in_turn(net, x + torch.arange(count) + torch.zeros(count) + torch.full((1,), count))


@right()
def temporaries_across_a_cut(net, x):
    return x.sin().square() + sum([block(x).exp() for block in net.blocks])


@right()
def a_mask_made_under_vmap(net, x):
    y, places = net.blocks[0](x), torch.arange(WIDTH)
    mask = torch.vmap(torch.vmap(lambda row, place: row[0] > place / 9, (None, 0)), (0, None))(y.detach(), places)
    return in_turn(net, x) * mask


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Buffer(torch.arange(1.0 * WIDTH), persistent=False)

    def forward(self):
        return self.rows


@right(table=Table())
def a_module_returns_its_buffer(net, x):
    rows = net.table()
    return in_turn(net, x * rows) + rows

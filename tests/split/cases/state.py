"""Cases of what a model keeps or draws: attributes, buffers, hooks and random numbers."""

import random

import torch
from torch import nn

from ..support import WIDTH, Block, in_turn
from .registry import after, refused, right

SIDE_OUTPUTS = []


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


@right()
def a_generator_on_one_side_of_a_cut(net, x):
    return in_turn(net, x + torch.randn(x.shape, generator=torch.Generator().manual_seed(1)))


@right()
def a_generator_on_both_sides_of_a_cut(net, x):
    generator = torch.Generator().manual_seed(1)
    for block in net.blocks:
        x = block(x) + torch.randn(x.shape, generator=generator)
    return x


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

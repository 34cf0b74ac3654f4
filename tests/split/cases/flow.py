"""Cases of what crosses a cut: control flow, weights, views, and what autograd needs."""

import collections
import dataclasses

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..support import WIDTH, in_turn
from .registry import after, refused, right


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


@right(block=after(lambda self, x: Record(x, Pair(2, "a"))))
def records(net, x):
    for block in net.blocks:
        record = block(x)
        x = record.value / record.pair.scale
    return x


@refused(r"the model uses the .* of an object")
def a_backward_hook(net, x):
    hooks = [block.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],)) for block in net.blocks]
    try:
        return in_turn(net, x)
    finally:
        for hook in hooks:
            hook.remove()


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

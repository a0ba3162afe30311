"""Each of these fails if torch changes a private API on which headrace stands."""

import copy
import weakref

import torch
from torch import nn

from headrace import torch_private
from headrace.tensors.layout import window


def test_become_keeps_the_object_its_gradient_and_its_hooks():
    parameter, seen = nn.Parameter(torch.ones(2)), []
    parameter.register_hook(seen.append)
    parameter.grad, reference = torch.ones(2), weakref.ref(parameter)
    torch_private.become(parameter, nn.Parameter(torch.full((2,), 3.0), requires_grad=False))
    parameter.square().sum().backward()
    assert (reference() is parameter, parameter.grad.tolist(), len(seen)) == (True, [7, 7], 1)


def test_sharing_and_the_life_of_a_window_are_seen():
    data = window(torch.zeros(64, dtype=torch.uint8), 8, 16)
    assert not torch_private.is_shared(data)
    inner, reference = window(data, 0, 4), torch_private.StorageWeakRef(data.untyped_storage())
    assert torch_private.is_shared(data)
    del data
    assert not reference.expired()
    del inner
    assert reference.expired()


def test_a_leaf_shares_the_version_but_is_no_view():
    data = torch.zeros(16, dtype=torch.uint8)
    leaf = torch_private.make_leaf(nn.Parameter, data.view(torch.float32))
    leaf.add_(1)
    assert (torch_private.version_of(data), leaf._is_view()) == (1, False)


def test_a_view_knows_its_base_also_in_inference_mode():
    parameter = nn.Parameter(torch.ones(4))
    with torch.inference_mode():
        view = parameter.view(2, 2).t()
    assert torch_private.base_of(view) is parameter and torch_private.base_of(parameter) is None


def test_the_call_attribute_replaces_a_call_and_is_not_copied():
    module = nn.Identity()
    vars(module)[torch_private.CALL] = lambda x: -x
    assert (module(1), torch_private.plain_call(module)(1), copy.copy(module)(1)) == (-1, 1, 1)


def test_written_arguments():
    assert torch_private.written_arguments(torch.ops.aten.add.out) == [(3, "out")]
    assert torch_private.operator_name(torch.ops.aten.add_.Tensor) == "add_"


def test_backward_is_noticed():
    x, seen = torch.ones(1, requires_grad=True), [torch_private.in_backward()]
    x.register_hook(lambda _: seen.append(torch_private.in_backward()))
    x.backward()
    assert seen == [False, True]


def test_the_compiler_is_noticed_and_kept_out():
    @torch_private.transparent_to_compiler
    def outer(x):
        return bool(torch_private.compiler_callback()), hidden(x), shown(x)

    def shown(x):
        return x + torch.compiler.is_compiling()

    hidden = torch_private.never_compiled(lambda x: shown(x))
    compiled = torch.compile(outer, backend="eager")
    assert torch_private.is_compiled(compiled)
    assert (outer(torch.tensor(0)), compiled(torch.tensor(0))) == ((False, 0, 0), (True, 0, 1))


def test_become_takes_over_what_a_subclass_keeps_in_slots():
    class Slotted(torch.Tensor):
        __slots__ = ("inner",)

    tensor, other = (torch_private.make_leaf(Slotted, torch.zeros(1)) for _ in range(2))
    tensor.inner, other.inner = "old", "new"
    torch_private.become(tensor, other)
    assert tensor.inner == "new"

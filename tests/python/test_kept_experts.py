"""An Experts is checked once, and still follows whatever becomes of its tensors."""

import concurrent.futures
import copy
import dataclasses
import gc
import io
import weakref

import pytest
import torch

import octomoe as om
from cases import make_case
from conftest import Backend
from octomoe._nests import map_tensors, named_tensors


def full_case(device):
    """With a tensor in every kind of place."""
    limits = torch.linspace(0.1, 2, 4, device=device)
    options = {"format": "int4", "scales": (1, 32), "zero": "packed", "pair": True, "bias": True}
    case = make_case(
        Backend(device, "a16"), activation=om.Activation("silu", limit=limits), **options
    )
    case.change_experts(expert_map=torch.arange(4, device=device))
    case.ids[:2] = torch.arange(4, device=device).view(2, 2)
    return case


def run_anew(case):
    return dataclasses.replace(case, experts=map_tensors(case.experts, torch.clone)).run()


@pytest.mark.parametrize(
    "swap",
    [lambda old, new: setattr(old, "data", new), torch.Tensor.set_, torch.utils.swap_tensors],
    ids=["data", "set_", "swap_tensors"],
)
def test_each_tensor_may_get_other_memory(device, swap):
    case = full_case(device)
    for name, tensor in named_tensors(case.experts, "experts"):
        before, old = case.run(), tensor.detach()  # Which keeps the old values where they were.
        swap(tensor, old.flip(0))
        assert not torch.equal(case.run(), before), name
        assert torch.equal(case.run(), run_anew(case)), name


def test_the_same_memory_may_get_other_strides_or_another_type(device):
    case = full_case(device)
    bias = case.experts.down.bias
    for change in (lambda: bias[:1].expand_as(bias), lambda: bias.view(torch.float16)):
        before = case.run()
        bias.data = change()
        assert not torch.equal(case.run(), before)
        torch.testing.assert_close(case.run(), run_anew(case), rtol=0, atol=0, equal_nan=True)


def test_a_tensor_that_no_longer_fits_is_refused_until_it_does(device):
    case = full_case(device)
    expected, scale = case.run(), case.experts.down.scale
    values = scale.clone()
    for spoil, text in [
        (lambda: scale.resize_(1), r"down.scale has shape \[1\]"),
        (lambda: scale.untyped_storage().resize_(0), "down.scale has .* null"),
        (lambda: setattr(scale, "data", values.short()), "down.scale has dtype torch.int16"),
    ]:
        spoil()
        for _ in range(2):
            with pytest.raises((TypeError, ValueError), match=text):
                case.run()
        scale.data = values.clone()
        assert torch.equal(case.run(), expected)


def test_parameters_are_followed_to_another_device(device):
    module = torch.nn.ParameterList([torch.randn(2, 64, 32), torch.randn(2, 32, 32)])
    experts = om.Experts(*module)
    x, ids, weights = torch.randn(3, 32), torch.tensor([[0], [1], [0]]), torch.ones(3, 1)
    experts(x, ids, weights)
    module.to(device, torch.bfloat16)
    with pytest.raises(TypeError, match=r"down\.data has dtype bfloat16, but must be float32"):
        experts(x, ids, weights)
    module.float()
    inputs = [tensor.to(device) for tensor in (x, ids, weights)]
    assert torch.equal(experts(*inputs), om.Experts(*module)(*inputs))


def pickled(experts, **options):
    file = io.BytesIO()
    torch.save(experts, file)
    file.seek(0)
    return torch.load(file, weights_only=False, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_reads_its_own_tensors(device, duplicate):
    case = full_case(device)
    expected = case.run()
    twin = dataclasses.replace(case, experts=duplicate(case.experts))
    case.experts.down.scale.zero_()
    assert torch.equal(twin.run(), expected)
    twin.experts.down.scale.zero_()
    assert torch.equal(twin.run(), case.run())


def test_a_pickle_opens_on_meta():
    assert pickled(full_case("cpu").experts, map_location="meta").down.data.is_meta


def test_threads_call_while_one_swaps_a_tensor():
    case = full_case("cpu")
    expected, scale = case.run(), case.experts.down.scale
    places = [scale.detach(), scale.clone()]

    def work(thread):
        for turn in range(30):
            if thread == 0:
                scale.data = places[turn % 2]
            assert torch.equal(case.run(), expected)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_experts_are_freed_though_a_tensor_refers_back_to_them():
    experts = full_case("cpu").experts
    experts.down.data.owner = experts
    memory = weakref.ref(experts.down.data.untyped_storage())
    del experts
    gc.collect()
    assert memory() is None

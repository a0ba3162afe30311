"""The redirect's tests again, and what it does about the limits of MPS."""

# ruff: noqa: F403, F405
import numpy as np
import pytest
import simgpu
import torch
from redirect.test_redirect import *
from simgpu import ledger
from torch.nn import functional

from headrace.redirect import attention, mode

pytestmark = pytest.mark.filterwarnings("ignore:MPS")


def test_float64_narrows_only_on_its_way_to_mps(redirected):
    wide = torch.tensor([1, 2], dtype=torch.float64)
    there = wide.cuda()
    narrowed = [
        there,
        there.double(),
        there.to(torch.float64),
        there.to(float),
        there.type(torch.cuda.DoubleTensor),
        torch.ones(2).cuda().cumsum(0, dtype=torch.double),
        wide.to(there.device),
        torch.tensor(wide.numpy(), device="cuda"),
        torch.tensor([np.float64(1), np.float64(2)], device="cuda"),
        torch.as_tensor(wide, device="cuda"),
        torch.arange(1, 3, dtype=torch.float64, device="cuda"),
    ]
    same(narrowed, [wide.float().to(redirected)] * len(narrowed))
    same([wide + 0, wide.float().double(), there.cpu().double(), there.to("cpu", torch.float64)], [wide] * 4)
    same([there.to(wide), there.type_as(wide), there.type(torch.DoubleTensor)], [wide] * 3)
    (back := torch.zeros_like(wide)).copy_(there)
    same(back, wide)
    assert wide.to(torch.complex128).cuda().dtype == torch.complex64
    with pytest.raises(TypeError):
        torch.ones("two", device="cuda")


def test_missing_operators_run_on_the_cpu(apple, redirected):
    plain = (torch.rand(3, 3) + 1).requires_grad_()
    x = plain.detach().cuda().requires_grad_()
    with pytest.warns(UserWarning, match="MPS lacks linalg_eigh"):
        result = torch.linalg.eigh(x)
    expected = torch.linalg.eigh(plain)
    same(result.eigenvalues, expected.eigenvalues.to(apple))
    (result.eigenvalues[0] + expected.eigenvalues[0]).backward()
    same(x.grad.cpu(), plain.grad)
    x, out = x.detach(), torch.empty(0, device="cuda")
    assert torch.lgamma(x, out=out) is out and x.lgamma_() is x
    same([x.cpu(), out.cpu()], [plain.lgamma()] * 2)


@pytest.mark.parametrize("spare", [True, False])
def test_the_cache_is_emptied_under_pressure_only(spare, apple, redirected):
    simgpu.reset(100 << 20, apple=True)
    x = torch.empty((50 if spare else 90) << 20, dtype=torch.uint8, device="cuda")[:1].clone()
    for _ in range(2 * mode.CALLS_BETWEEN_CHECKS):
        x.numel()
    assert ledger.empty_cache_calls == (not spare)


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("case", ["plain", "causal", "boolean", "additive", "padding", "scale"])
def test_attention_in_chunks_equals_torchs(case, kv_heads, redirected, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 2 * 4 * 13 * 3)
    options = {
        "plain": {},
        "causal": {"is_causal": True},
        "boolean": {"attn_mask": torch.rand(11, 13) > 0.3},
        "additive": {"attn_mask": torch.randn(2, 4, 11, 13)},
        "padding": {"attn_mask": torch.rand(2, 1, 1, 13) > 0.3},
        "scale": {"scale": 0.1},
    }[case] | {"enable_gqa": kv_heads != 4}
    inputs = torch.randn(2, 4, 11, 8), torch.randn(2, kv_heads, 13, 8), torch.randn(2, kv_heads, 13, 8)
    expected = functional.scaled_dot_product_attention(*inputs, **options)
    options = {name: value.cuda() if name == "attn_mask" else value for name, value in options.items()}
    result = functional.scaled_dot_product_attention(*(each.cuda() for each in inputs), **options)
    torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.parametrize("in_module", [False, True])
def test_attention_that_would_not_fit(in_module, apple, monkeypatch):
    if in_module and not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("this torch hides the attention inside the module from the redirect")
    monkeypatch.setattr(attention, "MOST_SCORES", 1 << 16)
    simgpu.reset(2 << 20, apple=True)
    x, module = torch.randn(1, 1024, 8).to(apple), torch.nn.MultiheadAttention(8, 1, batch_first=True).to(apple)

    @torch.no_grad()
    def attend():
        return module(x, x, x, need_weights=False)[0] if in_module else functional.scaled_dot_product_attention(x, x, x)

    with headrace.redirect_cuda(apple):
        assert attend().shape == x.shape
    with pytest.raises(torch.OutOfMemoryError):
        attend()

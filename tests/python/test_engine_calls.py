"""What a serving engine needs round the experts: padding rows, and a small router's product."""

import pytest
import torch

import octomoe as om
from cases import make_case, row_errors
from conftest import Backend
from octomoe import _native


@pytest.mark.parametrize("tokens", [1, 7, 700])
@pytest.mark.parametrize("router", [om.Router(2), om.Router(2, score="sigmoid", groups=2)])
def test_padding_rows_read_no_expert(device, tokens, router):
    case = make_case(Backend(device, "a16"), tokens=tokens)
    logits, padding = torch.randn(tokens, 4, device=device), torch.arange(tokens) % 3 == 0
    expected = om.reference(case.experts, case.x, *router(logits))
    case.x[padding], logits[padding] = torch.nan, torch.nan
    ids = torch.empty(tokens, 2, dtype=torch.int32, device=device)
    result = om.moe(case.x, logits, router, case.experts, padding=padding.to(device), ids_out=ids)
    assert not result[padding].any()
    assert torch.equal((ids == -1).cpu(), padding[:, None].expand(-1, 2))
    assert (row_errors(result[~padding], expected[~padding]) < 0.01).all()


@pytest.mark.parametrize("padding", [torch.zeros(4, dtype=torch.bool), torch.zeros(5)])
def test_bad_padding_is_refused(padding):
    case = make_case(Backend("cpu", "a16"))
    with pytest.raises((TypeError, ValueError), match="padding"):
        om.moe(case.x, torch.randn(5, 4), om.Router(2), case.experts, padding=padding)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden"), [(1, 128, 2048), (17, 60, 2880), (64, 3, 8), (5, 384, 7168)]
)
def test_a_small_routers_logits_are_exact(cuda, tokens, experts, hidden, dtype):
    """Sums of small integers are exact in FP32, in any order."""
    x, weight = (torch.randint(-4, 5, (n, hidden + 8), device=cuda) for n in (tokens, experts))
    x, weight = x.bfloat16()[:, :hidden], weight.bfloat16()[:, 8:]
    logits = torch.full((tokens + 1, experts + 1), 0.5, dtype=dtype, device=cuda)
    expected = logits.clone()
    expected[:-1, :-1] = x.double() @ weight.double().T
    assert _native.try_logits((x, weight, logits[:-1, :-1]))
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype"),
    [(8192, 2048, torch.bfloat16), (1, 2044, torch.bfloat16), (1, 2048, torch.float32)],
)
def test_other_products_are_left_to_the_caller(device, tokens, hidden, dtype):
    x, weight = (torch.ones(rows, hidden, dtype=dtype, device=device) for rows in (tokens, 128))
    logits = torch.zeros(tokens, 128, device=device)
    assert not _native.try_logits((x, weight, logits))
    assert not logits.any()

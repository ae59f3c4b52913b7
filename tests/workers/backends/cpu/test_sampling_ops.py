"""The sampler's ops against the reference, on rows with ties, masks and no valid token."""

from itertools import product

import pytest
import torch
from torch.testing import assert_close


@pytest.fixture(params=[1, 13, 3001])
def logits(request, cpu):
    rows = torch.randn(6, request.param) * torch.tensor([3, 3, 0.1, 30, 0, 2])[:, None]
    rows[1] = rows[1].round()
    rows[5, :-1].masked_fill_(torch.rand(request.param - 1) < 0.9, -torch.inf)
    return rows


def test_log_softmax(cpu, reference, logits):
    result = cpu().log_softmax(logits)
    assert_close(result, reference.log_softmax(logits))
    assert torch.equal(cpu(threads=1).log_softmax(logits[3:4]), result[3:4])


@pytest.mark.parametrize("k", [0, 1, 5, 400, 3001])
def test_top_breaks_ties_towards_the_lower_id(cpu, reference, logits, k):
    assert torch.equal(cpu().top(logits, k), reference.top(logits, k))


def test_truncate_keeps_the_same_tokens(cpu, reference, logits):
    limits = list(product((0, 0.02, 1), (0, 1, 7, 900, 5000), (1e-9, 0.31, 0.93, 1)))
    min_p, top_k, top_p = torch.tensor(limits).repeat_interleave(len(logits), 0).T.contiguous()
    top_p *= torch.where(top_p < 1, 0.9991, 1)  # off the exact borders of the all-equal row
    ours, theirs = logits.repeat(len(limits), 1), logits.repeat(len(limits), 1)
    cpu().truncate(ours, min_p, top_k.int(), top_p)
    reference.truncate(theirs, min_p, top_k.int(), top_p)
    assert torch.equal(ours, theirs)


def test_draw_inverts_the_cumulative_softmax(cpu, reference, logits):
    rows = logits.repeat(40, 1)
    uniform = torch.rand(len(rows))
    assert torch.equal(cpu().draw(rows, uniform), reference.draw(rows, uniform))


@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_a_masked_token_is_never_drawn(cpu, uniform):
    rows = torch.randn(200, 700).masked_fill(torch.rand(200, 700) < 0.9, -torch.inf)
    rows[:, :150] = rows[:, -150:] = -torch.inf
    drawn = cpu().draw(rows, torch.full((200,), float(uniform)))
    assert rows.gather(1, drawn[:, None]).isfinite().all()


def test_a_broken_row_gives_valid_ids_and_harms_no_other(cpu):
    backend, rows = cpu(), torch.randn(6, 333)
    rows[0], rows[1], rows[2, ::7], rows[3, 9], rows[4, 1:] = (
        -torch.inf, torch.nan, torch.nan, torch.inf, -torch.nan
    )  # fmt: skip

    def sample(x):
        ones = torch.ones(len(x))
        best = backend.top(x, 4)
        backend.truncate(x, ones / 100, ones.int() * 50, ones * 0.9)
        return torch.cat((best, backend.draw(x, ones / 2)[:, None]), 1)

    ids = sample(rows.clone())
    assert ((ids >= 0) & (ids < 333)).all()
    assert torch.equal(ids[5:], sample(rows[5:].clone()))

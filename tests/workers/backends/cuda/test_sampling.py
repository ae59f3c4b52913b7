"""The sampling ops: equal to the reference, ties and masks included."""

import pytest
import torch

from tests.workers.backends.cuda.inputs import Inputs

WIDTHS = [301, 20011]  # part of a chunk, and several


def logits_for(backend, width):
    """Rows: plain, full of ties and both zeros, mostly masked, flat, and one token at the end."""
    logits = Inputs(backend).floats(5, width) * 3
    logits[1] = logits[1].round().clamp(max=0)
    logits[2, logits[0] < 4] = -torch.inf
    logits[3] = -2.5
    logits[4, :-1] = -torch.inf
    return logits


def per_row(backend, value):
    dtype = torch.int32 if isinstance(value, int) else torch.float32
    return torch.full((5,), value, dtype=dtype, device=backend.device)


@pytest.mark.parametrize("width", WIDTHS)
def test_log_softmax(half, reference, width):
    logits = logits_for(half, width)
    result = half.log_softmax(logits)
    torch.testing.assert_close(result.cpu(), reference.log_softmax(logits.cpu()))
    assert torch.equal(half.log_softmax(logits[2:3].clone()), result[2:3])


@pytest.mark.parametrize(("width", "k"), [(7, 7), (301, 1), (20011, 9)])
def test_top(half, reference, width, k):
    logits = logits_for(half, width)
    if width > 8192:
        logits[0, 5::8192] = 50  # rivals in one column of chunks
    assert torch.equal(half.top(logits, k).cpu(), reference.top(logits.cpu(), k))


@pytest.mark.parametrize(
    ("width", "limits"),
    [
        (301, (0.0, 0, 1.0)),
        (301, (0.05, 0, 1.0)),
        (301, (1.0, 0, 1.0)),
        (301, (0.0, 1, 1.0)),
        (301, (0.0, 5000, 1.0)),
        (301, (0.0, 0, 1e-9)),
        (301, (0.01, 40, 0.83)),
        (20011, (0.0, 9001, 1.0)),
        (20011, (0.0, 0, 0.77)),
    ],
)
def test_truncate(half, reference, width, limits):
    def run(backend):
        logits = logits_for(backend, width)
        backend.truncate(logits, *(per_row(backend, limit) for limit in limits))
        return logits.cpu()

    assert torch.equal(run(half), run(reference))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("uniform", [0.0, 0.31, 0.97])
def test_draw(half, reference, width, uniform):
    def run(backend):
        return backend.draw(logits_for(backend, width), per_row(backend, uniform)).cpu()

    assert torch.equal(run(half), run(reference))


def test_the_largest_uniform_draws_no_masked_token(half):
    logits = logits_for(half, 20011)
    logits[:4, 9000:] = -torch.inf
    drawn = half.draw(logits, per_row(half, 1 - 2**-24))
    assert logits.gather(1, drawn[:, None]).isfinite().all()


def test_broken_rows_give_valid_ids_and_harm_no_other(half):
    def run(logits):
        best = half.top(logits, 2)
        half.truncate(logits, per_row(half, 0.001), per_row(half, 20), per_row(half, 0.9))
        return torch.cat((best, half.draw(logits, per_row(half, 0.5))[:, None]), 1)

    broken = logits_for(half, 301)
    broken[1], broken[2], broken[3, 7], broken[4, 7] = -torch.inf, torch.nan, torch.nan, torch.inf
    ids = run(broken)
    assert ((ids >= 0) & (ids < 301)).all()
    assert torch.equal(ids[0], run(logits_for(half, 301))[0])

import pytest
import torch

from vqtrain.learning.muon import Muon


def test_it_moves_matrices_as_torchs_muon_does():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(16, 48), (48, 16), (16, 16), (16, 48)]]
    ours, theirs = ([matrix.clone().requires_grad_() for matrix in start] for _ in range(2))
    optimizers = [Muon(ours, 0.01, 0.1), torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")]
    for _ in range(5):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()

    for mine, other, first in zip(ours, theirs, start, strict=True):
        # Torch's rounds to bfloat16.
        assert (mine - other).norm() < 0.04 * (other - first).norm()


def test_a_convolution_moves_as_the_matrix_of_its_filters():
    torch.manual_seed(0)
    filters = torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    matrix = filters.detach().flatten(1).clone().requires_grad_()
    filters.grad = torch.randn_like(filters)
    matrix.grad = filters.grad.flatten(1)
    Muon([filters, matrix], 0.01, 0.1).step()
    torch.testing.assert_close(filters.flatten(1), matrix)


@pytest.mark.parametrize("rank", [0, 1, 5, 64])
def test_it_is_the_plain_iteration_even_for_a_gradient_of_low_rank(rank):
    torch.manual_seed(0)
    weight = torch.zeros(64, 200, requires_grad=True)
    weight.grad = torch.randn(64, rank) @ torch.randn(rank, 200)
    x = weight.grad.double() / weight.grad.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    Muon([weight], 1, 0).step()
    assert (weight / (0.2 * 200**0.5) + x).norm() <= 0.01 * x.norm()


@pytest.mark.parametrize("is_tall", [False, True])
def test_a_large_matrix_moves_as_four_blocks_of_it_would(is_tall):
    torch.manual_seed(0)
    gradient, turned = torch.randn(128, 200), torch.t if is_tall else torch.clone
    whole, *blocks = (turned(torch.zeros(n, 200)).contiguous().requires_grad_() for n in (128, 32, 32, 32, 32))
    for weight, part in zip([whole, *blocks], [gradient, *gradient.chunk(4)], strict=True):
        weight.grad = turned(part).contiguous()
    Muon([whole, *blocks], 0.01, 0.1).step()
    torch.testing.assert_close(whole, torch.cat(blocks, dim=int(is_tall)))
    assert whole.all()

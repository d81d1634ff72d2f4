import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from vqtrain.policy import winograd


@given(*[st.integers(1, 7)] * 5)
def test_outputs_and_gradients_are_the_direct_convolutions(n_frames, n_in, n_out, height, width):
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(n_frames, n_in, height, width, generator=draws, requires_grad=True)
    weight = torch.randn(n_out, n_in, 3, 3, generator=draws, requires_grad=True)
    gradient = torch.randn(n_frames, n_out, height, width, generator=draws)
    found, wanted = (
        (y, *torch.autograd.grad(y, (x, weight), gradient))
        for y in (winograd.convolve(x, weight), F.conv2d(x, weight, padding=1))
    )
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_only_float32_training_takes_the_short_way(monkeypatch):
    convolve, calls = winograd.convolve, []
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: calls.append(1) or convolve(*arguments))
    layer, x = winograd.Conv3x3(256, 4), torch.randn(64, 256, 3, 3, generator=torch.Generator().manual_seed(0))
    short = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        layer(x)
    torch.testing.assert_close(short, layer.eval()(x), atol=1e-4, rtol=0)
    assert calls == [1]

"""Products that oneDNN takes over must stay in float32, and torch's settings must be left as they were."""

import pytest
import torch

from vqtrain.policy.precision import without_tf32
from vqtrain.training import cpu_products
from vqtrain.training.cpu_products import fastest_products

CPU = torch.device("cpu")


@pytest.fixture
def processor(monkeypatch):
    def name_it(name):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
        cpu_products._onednn_pays.cache_clear()

    yield name_it
    cpu_products._onednn_pays.cache_clear()


def setting():
    return torch.backends.mkldnn.matmul.fp32_precision


@pytest.mark.parametrize(
    "shapes", [((256, 128), (128, 384)), ((2048, 512), (512, 128)), ((8, 128, 128), (8, 128, 128))]
)
def test_products_keep_float32s_precision(processor, shapes):
    processor("AMD EPYC")  # Under this name, a processor with AMX is tried too, and must be turned down.
    draws = torch.Generator().manual_seed(0)
    left, right = (torch.randn(shape, generator=draws) for shape in shapes)
    before = setting()
    with fastest_products(CPU):
        product = left @ right
    assert setting() == before
    torch.testing.assert_close(product.double(), left.double() @ right.double(), rtol=0, atol=1e-3)  # bf16: 0.1


def test_a_processor_that_would_round_is_left_alone(processor, monkeypatch):
    processor("AMD EPYC")
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.bfloat16().float(), b))
    with fastest_products(CPU):
        assert setting() != "bf16"


@pytest.mark.parametrize(("name", "device"), [("Intel Xeon", "cpu"), ("AMD EPYC", "cuda")])
def test_other_processors_and_devices_are_left_alone(processor, name, device):
    processor(name)
    with fastest_products(torch.device(device)):
        assert setting() != "bf16"


def test_tf32_is_turned_off_and_on_again_meanwhile(processor, monkeypatch, request):
    processor("AMD EPYC")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = True
    with fastest_products(CPU), without_tf32():
        assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32

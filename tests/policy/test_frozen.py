"""The default encoder's fixed parts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from vqtrain import hub
from vqtrain.config.policy import PolicyConfig
from vqtrain.policy.backbones import make_backbone
from vqtrain.policy.camera_shift import ShiftFinder
from vqtrain.policy.frozen_backbone import HUB_ID
from vqtrain.policy_io.native import read_tensors

from support import make_model, table


@pytest.mark.slow
def test_the_frozen_backbone_computes_what_the_first_half_of_the_resnet_does():
    resnet, model = make_backbone(PolicyConfig(vision_backbone="resnet18")).eval(), make_model()
    resnet.load_state_dict(read_tensors(hub.download_file(HUB_ID, "model.safetensors")), False)
    pixels = torch.randn(2, 3, 50, 70)
    expected = resnet.layer2(resnet.layer1(F.max_pool2d(resnet.bn1(resnet.conv1(pixels)).relu(), 3, 2, 1)))
    for encoder in model.cameras:
        encoder.load_pretrained()
        torch.testing.assert_close(encoder.trunk(pixels), expected, atol=1e-3, rtol=1e-3)


def frames(seeds, **scene):
    return torch.from_numpy(np.stack([table.draw(table.blocks(seed), **scene) for seed in seeds]))


@pytest.mark.parametrize("cloth", [(150, 130, 100), (10, 90, 20)])
@pytest.mark.parametrize("shift", [(0, 0), (2, 0), (-1, 3), (-3, -2)])
def test_a_camera_shift_is_measured_whatever_lies_on_the_table(shift, cloth):
    aligner = ShiftFinder(table.SIZE)
    aligner.fit(frames(range(15)))
    found = aligner(frames(range(20, 25), shift=shift, cloth=cloth).float())
    np.testing.assert_allclose(found, np.tile(shift, (5, 1)), atol=0.6)


def test_a_bare_scene_gives_no_shift():
    aligner, noise = ShiftFinder(table.SIZE), torch.Generator().manual_seed(0)
    aligner.fit(torch.randint(100, 104, (15, *table.SIZE, 3), generator=noise))
    assert aligner(frames(range(5)).float()).abs().max() < 0.3


def test_a_fine_tune_keeps_the_scene_after_a_camera_shift_and_takes_a_new_one_after_a_move():
    aligner = ShiftFinder(table.SIZE)
    aligner.fit(frames(range(15)))
    for shift, expected in (((2, 0), (2, 0)), ((11, 9), (0, 0))):
        aligner.fit(frames(range(15), shift=shift))
        np.testing.assert_allclose(aligner(frames([20], shift=shift).float())[0], expected, atol=0.6)

import torch
from PIL import Image

import torchsig
from examples.resnet_pooling import RING_COUNT, main


def test_resnet_pooling_trains_backbone_and_both_pools(tmp_path):
    model, accuracy = main(step_count=40, figure_path=tmp_path / "pooling.png")

    initial_radii = torchsig.HilbertRingPool(RING_COUNT, learnable=True).radii
    assert accuracy > 0.75
    assert not torch.allclose(model.ring_pool.radii, initial_radii)
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
    assert Image.open(tmp_path / "pooling.png").size == (800, 260)

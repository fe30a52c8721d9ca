"""Compare the CPU's 3 x 3 convolutions with torch's."""

import numpy as np
import pytest
import torch

from audiotok.models.networks.winograd_2d import SingleChannelConvRelu, WinogradConvRelu


@pytest.mark.parametrize(("conv_class", "channels"), [(WinogradConvRelu, 5), (SingleChannelConvRelu, 1)])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (6, 12), (7, 5), (13, 20), (25, 161)])
def test_convolution_equals_torch_s_wherever_the_tiles_end(conv_class, channels, rows, columns):
    random = np.random.default_rng(0)
    weight = random.normal(0, 0.2, (9, channels, 3, 3))
    bias = random.normal(size=9)
    image = random.normal(size=(rows, columns, channels))
    expected = torch.conv2d(*map(torch.tensor, (image.transpose(2, 0, 1), weight, bias)), padding=1).relu()

    conv = conv_class(weight.astype(np.float32), bias.astype(np.float32))
    np.testing.assert_allclose(conv(image.astype(np.float32)), expected.permute(1, 2, 0), atol=1e-4)

import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from torchsig.functional import median_filter


@given(height=st.integers(1, 12), width=st.integers(1, 12), requires_grad=st.booleans())
def test_median_filter_matches_scipy(height, width, requires_grad):
    image = torch.randint(0, 9, (2, height, width), dtype=torch.uint8)
    expected = torch.from_numpy(ndimage.median_filter(image.numpy(), (1, 3, 3), mode="nearest")) / 255
    assert torch.equal(median_filter(image), expected)
    assert torch.equal(median_filter((image / 255).requires_grad_(requires_grad)), expected)


def test_median_filter_passes_gradcheck():
    assert torch.autograd.gradcheck(median_filter, torch.rand(1, 5, 6, dtype=torch.float64, requires_grad=True))

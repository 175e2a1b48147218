import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchsig.functional import fft_magnitude


@given(height=st.integers(1, 12), width=st.integers(5, 14), shift=st.booleans())
def test_fft_magnitude_matches_numpy_and_is_translation_invariant(height, width, shift):
    image = torch.rand(2, height, width, dtype=torch.float64)
    expected = np.abs(np.fft.fft2(image.numpy()))
    if shift:
        expected = np.fft.fftshift(expected, (-2, -1))
    np.testing.assert_allclose(fft_magnitude(image, shift), expected, atol=1e-12)
    np.testing.assert_allclose(fft_magnitude(image.roll((2, 3), (-2, -1)), shift), expected, atol=1e-12)

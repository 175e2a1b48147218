"""Rotation-invariant statistics of the relative orientation of the gradients in an image."""

import torch
from torch import Tensor

from torchsig.functional.grid import smooth_maps

# The Gaussian standard deviations of a point's near and far neighborhood, in grid steps.
_NEAR_SIGMA = 0.8
_FAR_SIGMA = 2.5
# The ratio of `contrast_floor` to the floor of the contrast and of the direction's magnitude, which are divisors.
_FLOOR_RATIO = 20
# Keeps the gradient of the `parallel` and `rectilinear` maps finite at zero.
_STRENGTH_FLOOR = 0.01
# Suppresses a mean direction whose magnitude is not well above that of noise.
_DOMINANT_DIRECTION_FLOOR = 0.05
# The near, far and overall neighborhoods.
_NEIGHBORHOOD_COUNT = 3
ORIENTATION_NAMES = (
    "near_parallel",
    "near_rectilinear",
    "far_parallel",
    "far_rectilinear",
    "overall_parallel",
    "overall_rectilinear",
    "along_image",
    "along_neighbours",
    "along_octave",
)


def compute_orientation_maps(structure_tensor: Tensor, coverage: Tensor, contrast_floor: float) -> Tensor:
    """Convert ``structure_tensor`` ``(N, octaves, 3, H, W)`` to maps ``(N, octaves, len(ORIENTATION_NAMES), H, W)``.

    With the contrast ``a = √⟨|g|²⟩``, the direction ``d = ⟨g²⟩ / a``, and ``[·]`` the mean over a neighborhood::

        parallel = |[d]| / [a]        rectilinear = |[d² / |d|]| / [a]

    ``rectilinear`` is also high where edges are perpendicular. The ``along`` maps are products ``Re d ē / a`` with the
    direction e of the image, of the far neighborhood and of the previous octave. These maps respond to a line that
    crosses the dominant orientation, such as a crack.
    """
    energy = structure_tensor[:, :, :1]
    contrast = (energy + contrast_floor**2 / _FLOOR_RATIO**2).sqrt()
    anisotropy = structure_tensor[:, :, 1:]
    cosine, half_sine = (anisotropy / contrast).split(1, dim=2)
    sine = 2 * half_sine
    magnitude = _compute_smooth_norm(cosine, sine, contrast_floor / _FLOOR_RATIO)
    double_angle_cosine = torch.addcmul(cosine * cosine, sine, sine, value=-1) / magnitude
    double_angle_sine = 2 * cosine * sine / magnitude
    harmonics = torch.cat([contrast + contrast_floor, cosine, double_angle_cosine, sine, double_angle_sine], dim=2)
    harmonics = harmonics * coverage[:, None]

    near_mean = smooth_maps(harmonics, _NEAR_SIGMA)
    far_mean = smooth_maps(harmonics, _FAR_SIGMA)
    image_mean = harmonics.mean((3, 4), keepdim=True).expand_as(harmonics)
    means = torch.stack([near_mean, far_mean, image_mean, harmonics], dim=2)
    mean_harmonics = means[:, :, :, 1:]
    mean_contrast = means[:, :, :, :1]
    # (N, octaves, neighborhood, cosine and sine, harmonic, H, W)
    vectors = (mean_harmonics / mean_contrast).unflatten(3, (2, 2))
    neighborhood_cosines = vectors[:, :, :_NEIGHBORHOOD_COUNT, 0]
    neighborhood_sines = vectors[:, :, :_NEIGHBORHOOD_COUNT, 1]
    strengths = _compute_smooth_norm(neighborhood_cosines, neighborhood_sines, _STRENGTH_FLOOR).flatten(2, 3)

    fundamental_harmonic = vectors[:, :, :, :, 0]
    _near_direction, far_direction, image_direction, point_direction = fundamental_harmonic.unbind(2)
    # `image_direction` is constant over the grid, so one point per octave is sufficient.
    octave_directions = image_direction[..., :1, :1]
    dominant_direction = octave_directions.mean(1, keepdim=True)
    dominant_cosine = dominant_direction[:, :, :1]
    dominant_sine = dominant_direction[:, :, 1:]
    dominant_norm = _compute_smooth_norm(dominant_cosine, dominant_sine, _DOMINANT_DIRECTION_FLOOR)
    dominant_direction = (dominant_direction / (2 * dominant_norm)).expand_as(point_direction)
    previous_octave_direction = point_direction.roll(1, dims=1)
    reference_directions = torch.stack([dominant_direction, far_direction, previous_octave_direction], dim=2)
    projections = (reference_directions * point_direction[:, :, None]).sum(3)
    return torch.cat([strengths, projections], dim=2)


def _compute_smooth_norm(x: Tensor, y: Tensor, floor: float) -> Tensor:
    return (torch.addcmul(x * x, y, y) + floor**2).sqrt()

"""95% confidence intervals for scores in [0, 1], with the group as the sampling unit."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

type FloatArray = NDArray[np.float64]

# The probability outside each bound of a 95% interval.
TAIL_PROBABILITY = 0.025


@dataclass(frozen=True)
class Estimate:
    """A score and the influence of each of G groups on it.

    Args:
        value: The point estimate.
        deviations: ``(G,)``, the delete-one-group jackknife deviations, scaled so that their squares sum to the
            variance.
        group_weights: ``(G,)``, the weight of each group in the score.
        components: The estimates whose mean is ``value``. It is empty unless the score is a mean.
    """

    value: float
    deviations: FloatArray
    group_weights: FloatArray
    components: tuple[Estimate, ...] = ()

    @property
    def effective_group_count(self) -> float:
        """``Σw² / Σw³``: the reciprocal of the mean group weight, weighted by each group's variance contribution."""
        squared_weights = self.group_weights**2
        return float(squared_weights.sum() / (squared_weights @ self.group_weights))

    def compute_interval(self) -> list[float]:
        """Return the 95% bounds. They equal the Clopper–Pearson bounds if each group is a single binary outcome."""
        group_count = self.effective_group_count
        # Convert the jackknife variance p(1-p)/(n-1) to the variance p(1-p)/(n+1) of a beta distribution.
        variance = float(self.deviations @ self.deviations) * (group_count - 1) / (group_count + 1)
        lower_bound = compute_lower_bound(self.value, variance, group_count)
        complement_bound = compute_lower_bound(1 - self.value, variance, group_count)

        # The pseudo-group may belong to any component, such as the class with the lowest recall. Use the worst case.
        component_count = len(self.components)
        for component in self.components:
            group_count = component.effective_group_count
            bound = compute_lower_bound(self.value, variance, group_count, component.value / component_count)
            lower_bound = min(lower_bound, bound)
            bound = compute_lower_bound(1 - self.value, variance, group_count, (1 - component.value) / component_count)
            complement_bound = min(complement_bound, bound)
        return [lower_bound, 1 - complement_bound]


def compute_lower_bound(value: float, variance: float, group_count: float, contribution: float | None = None) -> float:
    """Return the 2.5% quantile of a score after adding a pseudo-group whose predictions are all incorrect.

    The pseudo-group ensures a positive interval width when the sample variance is 0. ``contribution`` is multiplied
    by a Beta(``group_count``, 1) variable, and a beta distribution is fitted to the resulting score by its mean and
    variance.

    Args:
        value: The score, in [0, 1].
        variance: The variance of the score.
        group_count: The effective number of groups that the pseudo-group is added to.
        contribution: The part of ``value`` that these groups contribute. The default is ``value``.
    """
    if contribution is None:
        contribution = value
    if contribution < 1e-12:
        return value
    variance = min(variance, value * (1 - value))
    mean_shift = contribution / (group_count + 1)
    beta_mean = value - mean_shift
    beta_variance = (variance + mean_shift**2) * group_count / (group_count + 2)
    concentration = beta_mean * (1 - beta_mean) / beta_variance - 1
    quantile = betaincinv(beta_mean * concentration, (1 - beta_mean) * concentration, TAIL_PROBABILITY)
    return min(value, float(quantile))


def sum_values_by_group(group_indices: NDArray[np.intp], values: NDArray[Any]) -> FloatArray:
    """Return the sum of ``values`` for each index in ``group_indices``, with shape ``(G,)``."""
    return np.asarray(np.bincount(group_indices, values), dtype=np.float64)


def estimate_ratio(successes: FloatArray, trials: FloatArray) -> Estimate | None:
    """Estimate ``Σ successes / Σ trials`` from per-group counts ``(G,)``. Return None if there are no trials."""
    group_count = np.count_nonzero(trials)
    if group_count == 0:
        return None
    trial_count = trials.sum()
    value = min(1.0, float(successes.sum() / trial_count))
    group_weights = trials / trial_count
    if group_count == 1:
        # The jackknife is undefined for a single group, so use the maximum standard deviation of a proportion, 0.5.
        return Estimate(value, group_weights / 2, group_weights)
    deviations = (successes - value * trials) / (trial_count - trials) * np.sqrt(1 - 1 / group_count)
    return Estimate(value, deviations, group_weights)


def average_estimates(estimates: Iterable[Estimate | None]) -> Estimate | None:
    """Return the mean of the estimates that are not None, or None if all are.

    Deviations are averaged per group, which preserves the covariance of estimates that have groups in common.
    """
    components = tuple(estimate for estimate in estimates if estimate is not None)
    if not components:
        return None
    return Estimate(
        value=sum(component.value for component in components) / len(components),
        deviations=np.divide(sum(component.deviations for component in components), len(components)),
        group_weights=np.divide(sum(component.group_weights for component in components), len(components)),
        components=components,
    )

"""A command neither reads nor changes the global state of its caller."""

import logging
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import torchsig
from tests.support import GridMeanDescriptor


class DropoutHead(torchsig.MLPHead):
    """A custom head that samples from the global generator in ``fit_scores`` and in ``score``."""

    def fit_scores(self, *arguments):
        super().fit_scores(*arguments)
        self.set_fitted(bias0=torch.randn(4))

    def score(self, standardised):
        return super().score(torch.nn.functional.dropout(standardised, 0.5, self.training))


MODEL_BUILDERS = {
    "closed-form": lambda: {"descriptor": torchsig.HybridDescriptor(codes=2)},
    "gradient": lambda: {
        "descriptor": GridMeanDescriptor(),
        "head": DropoutHead(hidden=[4]),
        "augmentation": [v2.ColorJitter(0.2)],
        "max_epochs": 2,
    },
}


def fit_model_and_predict_classes(image_directory, model_options, seed=0):
    options = {"image_size": 16, "protocol": "holdout", "cache_gigabytes": 0, "enable_progress_bar": False}
    run = torchsig.fit(image_directory, seed=seed, accelerator="cpu", **options, **model_options)
    return torchsig.predict(run, image_directory, accelerator="cpu")


def get_global_state():
    _algorithm, numpy_key, *_ = np.random.get_state()
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": numpy_key.tolist(),
        "python": random.getstate(),
        "thread_count": torch.get_num_threads(),
        "log_level": logging.getLogger("lightning.pytorch").level,
    }


@pytest.mark.parametrize("build_options", MODEL_BUILDERS.values(), ids=MODEL_BUILDERS)
def test_commands_neither_modify_nor_depend_on_global_state(build_options, image_directory):
    tables = []
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        model_options = build_options()
        expected_state = get_global_state()
        tables.append(fit_model_and_predict_classes(image_directory, model_options))
        assert get_global_state() == expected_state
    assert tables[0].equals(tables[1])


@pytest.mark.parametrize("build_options", MODEL_BUILDERS.values(), ids=MODEL_BUILDERS)
def test_concurrent_fits_match_sequential_fits(build_options, image_directory):
    seeds = (1, 2, 3)
    model_options = build_options()
    expected_tables = [fit_model_and_predict_classes(image_directory, model_options, seed) for seed in seeds]
    expected_state, expected_filters = get_global_state(), list(warnings.filters)
    with ThreadPoolExecutor(len(seeds)) as executor:
        actual_tables = list(
            executor.map(lambda seed: fit_model_and_predict_classes(image_directory, model_options, seed), seeds)
        )
    assert get_global_state() == expected_state
    assert warnings.filters == expected_filters
    assert not expected_tables[0].equals(expected_tables[1])
    assert all(actual.equals(expected) for actual, expected in zip(actual_tables, expected_tables, strict=True))


@pytest.mark.parametrize("build_options", MODEL_BUILDERS.values(), ids=MODEL_BUILDERS)
def test_fit_ignores_inference_mode_and_autocast(build_options, image_directory):
    expected = fit_model_and_predict_classes(image_directory, build_options())
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        actual = fit_model_and_predict_classes(image_directory, build_options())
        assert torch.is_inference_mode_enabled()
    assert actual.equals(expected)

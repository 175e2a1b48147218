"""``ImageModel`` under an unmodified ``lightning.Trainer``, with ``ImageData`` or a custom ``DataLoader``."""

import itertools
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchsig
from tests.support import (
    CLASS_NAMES,
    GridMeanDescriptor,
    assert_same_weights,
    make_noise_image,
    save_image,
    write_class_directories,
    write_lesion_images,
)
from tests.training.trainer_support import (
    build_data_loader,
    build_mlp_model,
    build_trainer,
    make_labeled_images,
    run_test_stage,
)
from torchsig.training import ImageData, ImageModel

pytestmark = [pytest.mark.usefixtures("isolated_environment"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(params=["ImageData", "DataLoader"])
def build_data_arguments(request, image_directory):
    """Return a factory of a stage's Trainer arguments. Each call creates new objects, as separate scripts would."""

    def build_arguments(stage):
        if request.param == "ImageData":
            return {"datamodule": ImageData(image_directory, image_size=16, batch_size=8, val_fraction=0.25)}
        if stage == "fit":
            return {"train_dataloaders": build_data_loader(0, shuffle=True), "val_dataloaders": build_data_loader(1)}
        return {"dataloaders": build_data_loader(2)}

    return build_arguments


def count_test_images(model, data):
    trainer = build_trainer()
    trainer.test(model, data)
    return len(trainer.test_dataloaders.dataset)


@pytest.mark.parametrize("build_head", [torchsig.RBFHead, lambda: torchsig.MLPHead(hidden=[16])], ids=["rbf", "mlp"])
def test_trainer_fits_in_place_then_validates_tests_and_predicts(build_head, build_data_arguments):
    model = ImageModel(GridMeanDescriptor(), build_head(), learning_rate=0.01)
    trainer = build_trainer(max_epochs=12, logger=CSVLogger("logs"))
    trainer.fit(model, **build_data_arguments("fit"))
    images, labels = make_labeled_images(3)
    assert model(images).argmax(1).equal(labels)
    logged_metrics = pd.read_csv(Path(trainer.logger.log_dir, "metrics.csv"))
    assert logged_metrics[["train_loss", "val_loss", "val_balanced_accuracy"]].count().tolist() == [12] * 3
    (validation_metrics,) = trainer.validate(model, **build_data_arguments("validate"))
    assert validation_metrics["val_balanced_accuracy"] == 1
    (test_metrics,) = trainer.test(model, **build_data_arguments("test"))
    assert test_metrics["test_balanced_accuracy"] == 1
    probabilities = torch.cat(trainer.predict(model, **build_data_arguments("predict")))
    assert probabilities.argmax(1).equal(torch.arange(3).repeat_interleave(len(probabilities) // 3))
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(probabilities)))


def test_default_model_is_fitted_before_first_step(build_data_arguments):
    model = ImageModel()
    build_trainer(max_epochs=0).fit(model, **build_data_arguments("fit"))
    images, labels = make_labeled_images(3)
    assert not model.classifier.descriptor.needs_fit
    assert (model(images).argmax(1) == labels).float().mean() > 0.7


def test_frozen_descriptor_runs_once_per_image(build_data_arguments):
    arguments = build_data_arguments("fit")
    build_trainer(max_epochs=5).fit(build_mlp_model(), **arguments)
    assert GridMeanDescriptor.image_count == (21 if "datamodule" in arguments else 42)


def test_learnable_descriptor_parameters_are_updated(build_data_arguments):
    def train_descriptor(max_epochs):
        model = ImageModel(torchsig.HybridDescriptor(codes=2, learnable=True), torchsig.MLPHead(hidden=[4]))
        build_trainer(max_epochs=max_epochs).fit(model, **build_data_arguments("fit"))
        return dict(model.classifier.descriptor.named_parameters())

    initial_parameters = train_descriptor(max_epochs=0)
    trained_parameters = train_descriptor(max_epochs=1)
    assert initial_parameters
    for name, initial_value in initial_parameters.items():
        assert not trained_parameters[name].equal(initial_value), name


def test_checkpoint_loads_with_lightning_and_torchsig(build_data_arguments):
    model = build_mlp_model()
    callback = ModelCheckpoint("checkpoints", monitor="epoch", mode="max")
    build_trainer(callbacks=[callback]).fit(model, **build_data_arguments("fit"))
    images, _ = make_labeled_images(3)
    loaded_model = ImageModel.load_from_checkpoint(callback.best_model_path)
    torch.testing.assert_close(loaded_model(images), model(images))
    torch.testing.assert_close(torchsig.load(callback.best_model_path)(images), model(images).softmax(1))
    assert loaded_model.hparams.learning_rate == 0.03
    expected = build_trainer().test(model, **build_data_arguments("test"))
    actual = build_trainer().test(ImageModel(), **build_data_arguments("test"), ckpt_path=callback.best_model_path)
    assert actual == expected


def test_early_stopping_callback_stops_training(build_data_arguments):
    trainer = build_trainer(max_epochs=50, callbacks=[EarlyStopping("val_loss", min_delta=100, patience=2)])
    trainer.fit(build_mlp_model(), **build_data_arguments("fit"))
    assert trainer.current_epoch == 3


@pytest.mark.parametrize("use_data_loader", [False, True], ids=["ImageData", "DataLoader"])
def test_resumed_training_matches_uninterrupted_training(use_data_loader, image_directory):
    def train_model(max_epochs, ckpt_path=None):
        model = build_mlp_model()
        trainer = build_trainer(max_epochs=max_epochs)
        data = build_data_loader(0) if use_data_loader else ImageData(image_directory, image_size=16, batch_size=8)
        trainer.fit(model, data, ckpt_path=ckpt_path)
        return trainer

    checkpoint_path = train_model(max_epochs=2).checkpoint_callback.best_model_path
    resumed_model = train_model(max_epochs=4, ckpt_path=checkpoint_path).lightning_module
    expected_model = train_model(max_epochs=4).lightning_module
    torch.testing.assert_close(resumed_model.state_dict(), expected_model.state_dict())


def test_trainer_tests_all_images_of_new_directory(image_directory):
    model = build_mlp_model()
    build_trainer().fit(model, ImageData(image_directory, image_size=16))
    assert count_test_images(model, ImageData(write_class_directories(Path("new"), seed=1))) == 27


def test_head_is_refitted_after_fast_dev_run_or_reuse_in_new_model(image_directory):
    def fit_centers(model):
        build_trainer(max_epochs=0).fit(model, ImageData(image_directory, image_size=16))
        return model.classifier.head.centres

    fast_dev_run_model = ImageModel(GridMeanDescriptor())
    trained_model = ImageModel(GridMeanDescriptor())
    build_trainer(fast_dev_run=True).fit(fast_dev_run_model, build_data_loader(0))
    build_trainer().fit(trained_model, build_data_loader(0))
    expected = fit_centers(ImageModel(GridMeanDescriptor()))
    assert fit_centers(fast_dev_run_model).equal(expected)
    assert fit_centers(ImageModel(GridMeanDescriptor(), trained_model.classifier.head)).equal(expected)


def test_checkpoint_loading_preserves_parameter_identity():
    model = build_mlp_model()
    trainer = build_trainer()
    trainer.fit(model, build_data_loader(0))
    optimizer_parameters = list(model.parameters())
    trainer.test(model, build_data_loader(1), ckpt_path="best")
    for actual, expected in zip(model.parameters(), optimizer_parameters, strict=True):
        assert actual is expected


def test_bfloat16_training_does_not_round_frozen_descriptor(image_directory):
    descriptor_states = {}
    for precision in ("32-true", "bf16-true"):
        model = ImageModel(torchsig.HybridDescriptor(codes=2), torchsig.MLPHead(hidden=[4]))
        build_trainer(precision=precision, max_epochs=1).fit(model, ImageData(image_directory, image_size=16))
        descriptor_states[precision] = model.descriptor.state_dict()
    assert_same_weights(descriptor_states["bf16-true"], descriptor_states["32-true"])


def test_multiple_test_loaders_are_scored_separately():
    model = ImageModel(GridMeanDescriptor())
    build_trainer().fit(model, build_data_loader(0))
    images, labels = make_labeled_images(1)
    mislabeled_loader = DataLoader(TensorDataset(images, (labels[:, None] + 1) % 3), batch_size=8)
    scores = build_trainer().test(model, [build_data_loader(1), mislabeled_loader])[0]
    assert [scores[f"test_balanced_accuracy/dataloader_idx_{index}"] for index in (0, 1)] == [1, 0]


def test_infinite_dataset_is_read_up_to_max_steps():
    class InfiniteDataset(IterableDataset):
        def __iter__(self):
            for seed in itertools.count():
                images, labels = make_labeled_images(seed, images_per_class=1)
                yield from zip(images, labels, strict=True)

    model = ImageModel(GridMeanDescriptor())
    build_trainer(max_steps=4).fit(model, DataLoader(InfiniteDataset(), batch_size=3))
    assert len(model.classifier.head.centres) == 12


def test_state_dict_includes_classes_preprocessing_and_training_image_records(image_directory):
    model = build_mlp_model()
    restored_model = ImageModel()
    build_trainer().fit(model, ImageData(image_directory, image_size=20))
    restored_model.load_state_dict(model.state_dict())
    assert restored_model.classifier.classes == list(CLASS_NAMES)
    test_image_count = count_test_images(restored_model, ImageData(image_directory, seed=1))
    assert test_image_count == count_test_images(model, ImageData(image_directory))
    assert test_image_count < 9
    images, _ = make_labeled_images(3)
    torch.testing.assert_close(restored_model(images), model(images))


def test_torchvision_dataset_provides_class_names_and_training_image_records(image_directory):
    model = ImageModel(torchsig.MomentDescriptor(0, 0))
    dataset = ImageFolder(image_directory, v2.Compose([v2.ToImage(), v2.ToDtype(torch.float, scale=True)]))
    build_trainer().fit(model, DataLoader(Subset(dataset, range(1, 25)), batch_size=8))
    assert torchsig.test(model, image_directory).scores["images"] == 3
    predictions = torchsig.predict(model.classifier, image_directory)
    expected_classes = [Path(image_name).parent.name for image_name in predictions.image]
    assert predictions.prediction.tolist() == expected_classes


def test_custom_optimizer_and_scheduler_are_used(image_directory):
    def build_scheduler(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0, threshold=100)

    model = ImageModel(
        GridMeanDescriptor(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        lr_scheduler=build_scheduler,
    )
    trainer = build_trainer(max_epochs=3)
    trainer.fit(model, ImageData(image_directory, image_size=16, val_fraction=0.25))
    (optimizer,) = trainer.optimizers
    assert isinstance(optimizer, torch.optim.SGD)
    (parameter_group,) = optimizer.param_groups
    assert parameter_group["lr"] == 0.025


def test_image_data_splits_are_group_disjoint_and_seeded():
    label_table = write_lesion_images(Path("images"), lesions_per_class=10)

    def get_split_groups(seed):
        data = ImageData("images", label_table, image_size=16, seed=seed)
        loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
        assert sum(len(labels) for loader in loaders for _, labels in loader) == len(label_table)
        groups = data.get_fold_data().dataset.samples.group_ids
        return [{groups[index] for index in loader.dataset.indices} for loader in loaders]

    split_groups = get_split_groups(seed=0)
    assert all(split_groups)
    assert sum(len(groups) for groups in split_groups) == 30
    assert get_split_groups(seed=0) == split_groups
    assert get_split_groups(seed=1) != split_groups


def test_image_data_uses_predefined_split_and_scores_unseen_class_as_error():
    for seed, split in enumerate(("train", "val", "test")):
        write_class_directories(Path("data", split), images_per_class=5 - seed, seed=seed)
    save_image(Path("data/test/white/0.png"), make_noise_image(220, 99))
    model = ImageModel(GridMeanDescriptor())
    data = ImageData("data", image_size=16)
    build_trainer().fit(model, data)
    test_metrics = run_test_stage(model, data)
    assert test_metrics["test_balanced_accuracy"] == 0.75
    fold = data.get_fold_data().fold
    assert [len(fold.training_indices), len(fold.validation_indices), len(fold.test_indices)] == [15, 12, 10]


def test_trainer_rejects_training_images_as_test_set(image_directory):
    run = torchsig.fit(image_directory, descriptor=GridMeanDescriptor(), image_size=16, folds=2, output="run")
    assert run.scores["accuracy"] == 1
    with pytest.raises(torchsig.InputError, match="overlap the model's training"):
        build_trainer().test(ImageModel.load_from_checkpoint("run/model.ckpt"), ImageData(image_directory))
    new_data = ImageData(write_class_directories(Path("new"), seed=1))
    test_metrics = run_test_stage(ImageModel(), new_data, "run/model.ckpt")
    assert test_metrics["test_balanced_accuracy"] == 1


def test_predict_preserves_order_of_images_with_mixed_sizes():
    for index in range(12):
        label = index // 6
        image = make_noise_image(60 + 100 * label, index, (16, 16 + index % 3))
        save_image(Path(f"images/{label}/{index:02}.png"), image)
    model = ImageModel(GridMeanDescriptor(), augmentation=[v2.RandomHorizontalFlip()])
    data = ImageData("images", resize="native")
    build_trainer().fit(model, data)
    probabilities = torch.cat(build_trainer().predict(model, data))
    assert probabilities.argmax(1).tolist() == [0] * 6 + [1] * 6


def test_trainer_test_rejects_unfitted_model():
    with pytest.raises(torchsig.NotFittedError):
        build_trainer().test(build_mlp_model(), build_data_loader(0))


def test_fit_rejects_augmentation_with_custom_data_loader():
    model = ImageModel(GridMeanDescriptor(), augmentation=[v2.RandomHorizontalFlip()])
    with pytest.raises(torchsig.InputError, match="augmentation"):
        build_trainer().fit(model, build_data_loader(0))


def test_fit_rejects_data_loader_without_batches():
    empty_loader = DataLoader(TensorDataset(*make_labeled_images(0)), batch_size=99, drop_last=True)
    with pytest.raises(torchsig.InputError, match="drop_last"):
        build_trainer().fit(build_mlp_model(), empty_loader)


def test_fit_rejects_batches_without_labels():
    images, _ = make_labeled_images(0)
    with pytest.raises(torchsig.InputError, match=r"\(images, labels\)"):
        build_trainer().fit(build_mlp_model(), DataLoader(images, batch_size=2))

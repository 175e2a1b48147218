"""The batches and the classes of a custom ``DataLoader``, and options that an unmodified Trainer must apply."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassF1Score
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchsig
from tests.support import GridMeanDescriptor, write_class_directories
from tests.training.trainer_support import (
    build_data_loader,
    build_mlp_model,
    build_trainer,
    make_labeled_images,
    run_test_stage,
)
from torchsig.tasks.classification.metrics import BalancedAccuracy
from torchsig.training import ImageData, ImageModel

pytestmark = [pytest.mark.usefixtures("isolated_environment"), pytest.mark.filterwarnings("ignore")]


def build_image_folder_loader(directory):
    return DataLoader(ImageFolder(directory, v2.ToImage()), batch_size=8)


@pytest.fixture
def trained_module(image_directory):
    module = ImageModel(GridMeanDescriptor(), learning_rate=0.01)
    build_trainer(max_epochs=0).fit(module, ImageData(image_directory, image_size=16))
    return module


@pytest.mark.parametrize("invalid_label", [0.5, torch.nan])
def test_non_integer_float_labels_are_rejected(invalid_label, trained_module):
    images, labels = make_labeled_images(0)
    float_labels = labels.float()
    float_loader = DataLoader(TensorDataset(images, float_labels), batch_size=8)
    test_metrics = run_test_stage(trained_module, float_loader)
    assert test_metrics["test_balanced_accuracy"] == 1
    float_labels[-1] = invalid_label
    with pytest.raises(torchsig.InputError, match="task='classification' requires integer class indices"):
        build_trainer().fit(build_mlp_model(), float_loader)
    with pytest.raises(torchsig.InputError, match="integer class indices"):
        build_trainer().test(trained_module, float_loader)


def test_image_folder_with_fewer_classes_is_matched_by_name(trained_module):
    directory = write_class_directories(Path("subset"), seed=1)
    shutil.rmtree(directory / "dark")
    test_metrics = run_test_stage(trained_module, build_image_folder_loader(directory))
    assert test_metrics["test_balanced_accuracy"] == 1
    build_trainer(max_epochs=10).fit(
        trained_module, build_image_folder_loader(directory), build_image_folder_loader(directory)
    )
    predictions = torchsig.predict(trained_module, directory)
    expected_classes = [Path(image_name).parent.name for image_name in predictions.image]
    assert predictions.prediction.tolist() == expected_classes


def test_image_folder_with_unknown_class_is_scored_as_error_and_not_trained(trained_module):
    directory = write_class_directories(Path("mixed"), seed=1, gray_levels={"black": 30, "light": 180})
    test_metrics = run_test_stage(trained_module, build_image_folder_loader(directory))
    assert test_metrics["test_balanced_accuracy"] == 0.5
    with pytest.raises(torchsig.InputError, match="got an unknown class"):
        build_trainer().fit(trained_module, build_image_folder_loader(directory))
    shutil.rmtree(directory / "light")
    with pytest.raises(torchsig.InputError, match="matched by name"):
        build_trainer().test(trained_module, build_image_folder_loader(directory))


def test_dict_batches_match_tuple_batches():
    images, labels = make_labeled_images(0)
    records = [{"image": image, "label": label, "path": "unused"} for image, label in zip(images, labels, strict=True)]
    loader_by_format = {"dict": DataLoader(records, batch_size=8), "tuple": build_data_loader(0)}
    test_metrics = {}
    probabilities = {}
    for batch_format, loader in loader_by_format.items():
        module = build_mlp_model()
        trainer = build_trainer()
        trainer.fit(module, loader, loader)
        test_metrics[batch_format] = trainer.test(module, loader)
        probabilities[batch_format] = torch.cat(trainer.predict(module, loader)).tolist()
    assert test_metrics["dict"] == test_metrics["tuple"]
    assert probabilities["dict"] == probabilities["tuple"]
    unlabeled_loader = DataLoader([{"image": image} for image in images], batch_size=8)
    assert torch.cat(trainer.predict(module, unlabeled_loader)).tolist() == probabilities["dict"]
    with pytest.raises(torchsig.InputError, match="no labels"):
        trainer.test(module, unlabeled_loader)


def test_learnable_descriptor_on_data_loader_saves_ood_detector_in_checkpoint():
    module, trainer = ImageModel(torchsig.HybridDescriptor(codes=2, learnable=True)), build_trainer(max_epochs=1)
    trainer.fit(module, build_data_loader(0))
    assert module.classifier.head.knows_distances
    assert torchsig.load(trainer.checkpoint_callback.best_model_path).head.knows_distances


def test_load_from_checkpoint_rejects_different_descriptor():
    trainer = build_trainer()
    trainer.fit(ImageModel(torchsig.MomentDescriptor(2, 1)), build_data_loader(0))
    path = trainer.checkpoint_callback.best_model_path
    assert ImageModel.load_from_checkpoint(path, descriptor=torchsig.MomentDescriptor(2, 1)).trained
    for part_name, part in (
        ("descriptor", torchsig.MomentDescriptor(3, 1)),
        ("head", torchsig.MLPHead()),
        ("descriptor", GridMeanDescriptor()),
    ):
        with pytest.raises(torchsig.InputError, match=f"different {part_name}"):
            ImageModel.load_from_checkpoint(path, **{part_name: part})


def test_predict_skips_unreadable_image_and_files_match_rows(trained_module, capsys):
    directory = write_class_directories(Path("new"), seed=1)
    (directory / "dark/03.png").write_bytes(b"")
    with pytest.raises(torchsig.InputError, match=r"dark/03\.png"):
        build_trainer().predict(trained_module, ImageData(directory))
    data = ImageData(directory, skip_unreadable=True)
    class_indices = torch.cat(build_trainer().predict(trained_module, data)).argmax(1)
    assert "dark/03.png" in capsys.readouterr().out
    assert len(class_indices) == 26
    predicted_classes = [trained_module.classifier.classes[index] for index in class_indices]
    assert predicted_classes == [file.path.parent.name for file in data.files()]


def test_extra_metrics_are_logged_for_validation_and_test():
    metrics = MetricCollection({"f1": MulticlassF1Score(3)})
    module, trainer = ImageModel(GridMeanDescriptor(), metrics=metrics), build_trainer()
    trainer.fit(module, build_data_loader(0), build_data_loader(1))
    assert trainer.callback_metrics["val_f1"] == 1
    images, labels = make_labeled_images(2)
    mislabeled_loader = DataLoader(TensorDataset(images, (labels + 1) % 3), batch_size=8)
    (test_metrics,) = trainer.test(module, mislabeled_loader)
    assert test_metrics["test_f1"] == 0


def test_balanced_accuracy_matches_scikit_learn_with_absent_and_unknown_classes():
    probabilities = torch.rand(200, 4)
    # Class 1 is absent from the targets, and class 5 has no probability column.
    target_classes = torch.tensor([0, 2, 3, 5])
    targets = target_classes[torch.randint(len(target_classes), (200,))]
    metric = BalancedAccuracy()
    for rows in torch.arange(200).split(64):
        metric.update(probabilities[rows], targets[rows])
    assert float(metric.compute()) == pytest.approx(balanced_accuracy_score(targets, probabilities.argmax(1)))


def test_concatenated_image_folders_are_matched_by_name_or_rejected(trained_module, image_directory):
    directory = write_class_directories(Path("subset"), seed=1, gray_levels={"light": 180, "medium": 110})
    dataset = ImageFolder(directory, v2.ToImage())
    test_metrics = run_test_stage(trained_module, DataLoader(dataset + dataset, batch_size=8))
    assert test_metrics["test_balanced_accuracy"] == 1
    with pytest.raises(torchsig.InputError, match="different classes"):
        build_trainer().test(trained_module, DataLoader(dataset + ImageFolder(image_directory, v2.ToImage())))


def test_label_values_instead_of_class_indices_are_rejected():
    images, labels = make_labeled_images(0)
    module = ImageModel(GridMeanDescriptor())
    build_trainer(max_epochs=0).fit(module, ImageData(images, labels + 1, image_size=16))
    with pytest.raises(torchsig.InputError, match="indices into the model's classes 1, 2, 3"):
        build_trainer().test(module, DataLoader(TensorDataset(images, labels + 1), batch_size=8))


def test_image_data_dataset_supports_default_data_loader(image_directory):
    data = ImageData(image_directory, image_size=16)
    images, labels = next(iter(DataLoader(data.train_dataloader().dataset, batch_size=4)))
    assert images.shape == (4, 3, 16, 16)
    assert [data.classes[index] for index in labels] == ["dark"] * 4


def test_trainer_test_after_failed_fit_loads_finalized_checkpoint(image_directory):
    def raise_in_second_epoch(trainer, module):
        if trainer.current_epoch == 1:
            raise RuntimeError("injected")

    module = build_mlp_model()
    checkpoint_callback = ModelCheckpoint("checkpoints")
    trainer = build_trainer(callbacks=[checkpoint_callback, LambdaCallback(on_train_epoch_start=raise_in_second_epoch)])
    data = ImageData(image_directory, image_size=16, val_fraction=0.25)
    with pytest.raises(RuntimeError, match="injected"):
        trainer.fit(module, data)
    path = checkpoint_callback.best_model_path
    assert build_trainer().test(module, data, path) == build_trainer().test(ImageModel(), data, path)
    restored_module = ImageModel()
    restored_module.load_state_dict(torch.load(path)["state_dict"])
    torch.testing.assert_close(restored_module.classifier.state_dict(), torchsig.load(path).state_dict())


def test_descriptor_unfrozen_by_callback_refits_ood_detector_or_is_rejected(image_directory):
    def build_frozen_module():
        descriptor = torchsig.HybridDescriptor(codes=2, learnable=True).requires_grad_(False)
        return ImageModel(descriptor, learning_rate=0.1)

    def unfreeze_in_second_epoch(trainer, module):
        module.descriptor.requires_grad_(trainer.current_epoch == 1)

    callbacks = [LambdaCallback(on_train_epoch_start=unfreeze_in_second_epoch)]
    fitted_flags = []
    module = build_frozen_module()
    record_flag = LambdaCallback(
        on_train_epoch_end=lambda *_: fitted_flags.append(module.classifier.head.knows_distances)
    )
    build_trainer(callbacks=[*callbacks, record_flag]).fit(module, build_data_loader(0))
    assert fitted_flags == [True, False]
    assert module.classifier.head.knows_distances
    with pytest.raises(torchsig.InputError, match="got cached features"):
        build_trainer(callbacks=callbacks).fit(build_frozen_module(), ImageData(image_directory, image_size=16))


def test_checkpoint_stores_averaged_weights(trained_module):
    trainer = build_trainer(callbacks=[WeightAveraging(use_buffers=True)])
    trainer.fit(trained_module, build_data_loader(0))
    saved_model = torchsig.load(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(saved_model.state_dict(), trained_module.classifier.state_dict())


class ScaledImageModel(ImageModel):
    def __init__(self, **options):
        super().__init__(GridMeanDescriptor(), **options)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return super().training_step(batch) + self.scale


def test_subclass_parameter_is_restored_from_checkpoint_and_pickle():
    module, trainer = ScaledImageModel(learning_rate=0.1), build_trainer()
    trainer.fit(module, build_data_loader(0))
    assert module.scale < 0.9
    path = trainer.checkpoint_callback.best_model_path
    tested_module = ScaledImageModel()
    build_trainer().test(tested_module, build_data_loader(1), path)
    for restored_module in (
        ScaledImageModel.load_from_checkpoint(path),
        tested_module,
        pickle.loads(pickle.dumps(module)),
    ):
        assert restored_module.scale == module.scale

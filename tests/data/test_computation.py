import numpy as np
import pytest
import torch

from torchsig.data.images.batches import DescriptorInput, ImageStacks, RowBatch, stack_images_by_shape
from torchsig.data.loading import computation
from torchsig.errors import InputError

CPU = torch.device("cpu")


def create_batches(sizes_by_batch):
    """Return batches of constant images whose values count from 0. Images of an odd size have a mask."""
    batches = []
    value = 0
    for sizes in sizes_by_batch:
        inputs = []
        for size in sizes:
            mask = torch.ones(1, size, size, dtype=torch.bool) if size % 2 else None
            inputs.append(DescriptorInput(torch.full((1, size, size), float(value)), mask))
            value += 1
        batches.append(RowBatch(list(range(len(sizes))), stack_images_by_shape(inputs)))
    return batches


def compute_rows(batches, max_row_count=100):
    """Return the value of each image by batch, and the shape of each call that had enough memory."""
    call_shapes = []

    def compute_means(images, mask=None):
        if len(images) > max_row_count:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        call_shapes.append((len(images), images.shape[-1]))
        return images.mean((1, 2, 3))

    rows = [batch.values.tolist() for batch in computation.compute_batches_on_device(compute_means, batches, CPU)]
    return rows, call_shapes


def test_stacks_of_one_shape_are_merged_across_batches():
    rows, call_shapes = compute_rows(create_batches([[4, 3, 4], [], [3], [4, 6], []]))
    assert rows == [[0, 1, 2], [], [3], [4, 5], []]
    assert call_shapes == [(3, 4), (2, 3), (1, 6)]


@pytest.mark.parametrize("seed", range(5))
def test_rows_do_not_depend_on_the_window_limits(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    batches = create_batches([generator.integers(2, 6, generator.integers(6)).tolist() for _ in range(12)])
    expected_rows, _ = compute_rows(batches)
    monkeypatch.setattr(computation, "WINDOW_VALUE_COUNT", 60)
    monkeypatch.setattr(computation, "MAX_WINDOW_BATCH_COUNT", 2)
    assert compute_rows(batches)[0] == expected_rows


def test_a_large_batch_is_uploaded_one_window_ahead(monkeypatch):
    monkeypatch.setattr(computation, "WINDOW_VALUE_COUNT", 32)
    events = []
    monkeypatch.setattr(computation, "_upload_tensor", lambda device, stream, tensor: events.append("upload") or tensor)
    batch = RowBatch([0] * 6, ImageStacks([DescriptorInput(torch.zeros(1, 1, 4, 4))] * 6, range(6)))
    list(computation.compute_batches_on_device(lambda images: events.append("call") or images, [batch], CPU))
    assert events == ["upload", "upload", "call"] * 3


def test_out_of_memory_halves_the_call():
    rows, call_shapes = compute_rows(create_batches([[3] * 4, [3] * 3]), max_row_count=2)
    assert rows == [[0, 1, 2, 3], [4, 5, 6]]
    assert [row_count for row_count, _ in call_shapes] == [1, 2, 2, 2]


def test_out_of_memory_for_one_image_names_the_options():
    with pytest.raises(InputError, match=r"too little free memory.*image_size.*accelerator='cpu'"):
        compute_rows(create_batches([[4, 4]]), max_row_count=0)

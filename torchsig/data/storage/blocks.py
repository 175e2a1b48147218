"""A cache of blocks, each of which contains several images and has no random access."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

# The limit on the decompressed size of a compressed tar file, and of the images in one Parquet row group.
MAX_BLOCK_BYTES = 2 * 10**9
# Training reads images repeatedly and in random order. A single pass requires only the latest blocks.
_RANDOM_ACCESS_BYTES = 1 << 30
_SEQUENTIAL_ACCESS_BYTES = 1 << 24

_sequential_context_count = 0
_blocks: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
_lock = threading.Lock()


def get_block[Block](key: Hashable, read_block: Callable[[], Block], get_size: Callable[[Block], int]) -> Block:
    """Return the block ``key``, from ``read_block`` unless it is cached. The latest block is always retained."""
    block: Block
    with _lock:
        if key in _blocks:
            _blocks.move_to_end(key)
            block, _ = _blocks[key]
            return block
    block = read_block()
    with _lock:
        _blocks[key] = block, get_size(block)
        total_bytes = sum(byte_count for _, byte_count in _blocks.values())
        capacity_bytes = _SEQUENTIAL_ACCESS_BYTES if _sequential_context_count else _RANDOM_ACCESS_BYTES
        while total_bytes > capacity_bytes and len(_blocks) > 1:
            _, (_, byte_count) = _blocks.popitem(last=False)
            total_bytes -= byte_count
    return block


def clear_blocks() -> None:
    """Release all cached blocks."""
    with _lock:
        _blocks.clear()


@contextmanager
def use_sequential_access() -> Iterator[None]:
    """Cache only the latest blocks inside this context, in all threads and in the workers that are forked in it."""
    global _sequential_context_count
    # The contexts of a job and of its tasks on a thread pool overlap.
    with _lock:
        _sequential_context_count += 1
    try:
        yield
    finally:
        with _lock:
            _sequential_context_count -= 1

"""Approximate nearest-neighbor search with a forest of random projection trees."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.types import Array


class Neighbors(NamedTuple):
    """The ``(N, K)`` indices of K neighbors of N points, and their ascending distances, which are padded with inf."""

    indices: Array
    distances: Array


class LeafDistances(NamedTuple):
    """The indices of Q queries and R references in one leaf, and their ``(Q, R)`` squared distances."""

    query_indices: Array
    reference_indices: Array
    squared_distances: Array


class Forest:
    """Random partitions of points into leaves, within which the search is exhaustive.

    Args:
        points: The ``(N, D)`` ``float32`` points.
        is_included: The ``(N,)`` mask of the points that can be a query or a neighbor.
        tree_count: The number of partitions.
        leaf_size: The maximum number of points in a leaf.
    """

    def __init__(self, points: Tensor, is_included: Array, tree_count: int, leaf_size: int) -> None:
        self.points = points
        self.squared_norms = torch.linalg.vector_norm(points, dim=1).square()
        self.leaves: list[Array] = []
        generator = np.random.default_rng(0)
        root_indices = np.flatnonzero(is_included)
        pending_nodes = [root_indices] * (tree_count if len(root_indices) > leaf_size else 1)
        while pending_nodes:
            node_indices = pending_nodes.pop()
            if len(node_indices) <= leaf_size:
                self.leaves.append(node_indices)
                continue
            node_points = points.index_select(0, torch.from_numpy(node_indices))
            start_index, end_index = generator.choice(len(node_indices), 2, replace=False)
            projections = (node_points @ (node_points[start_index] - node_points[end_index])).numpy()
            median_index = len(node_indices) // 2
            sorted_indices = node_indices[projections.argpartition(median_index)]
            pending_nodes += [sorted_indices[:median_index], sorted_indices[median_index:]]

    def iterate_leaf_distances(self, is_query: Array, is_reference: Array) -> Iterator[LeafDistances]:
        """Yield the distances from the queries to the references of each leaf, which the ``(N,)`` masks select."""
        for leaf_indices in self.leaves:
            query_indices = leaf_indices[is_query[leaf_indices]]
            reference_indices = leaf_indices[is_reference[leaf_indices]]
            if len(query_indices) and len(reference_indices):
                queries = self.points.index_select(0, torch.from_numpy(query_indices))
                references = self.points.index_select(0, torch.from_numpy(reference_indices))
                squared_distances = torch.addmm(self.squared_norms[reference_indices], queries, references.T, alpha=-2)
                squared_distances += self.squared_norms[query_indices, None]
                yield LeafDistances(query_indices, reference_indices, squared_distances.numpy())

    def find_neighbors(self, components: Array, is_query: Array, neighbor_count: int) -> Neighbors:
        """Return the nearest points of each query that differ from it in their ``(N,)`` ``components``."""
        indices = np.zeros((len(components), neighbor_count), np.int64)
        distances = np.full(indices.shape, np.inf, np.float32)
        components = components.astype(np.int32)
        for queries, references, squared_distances in self.iterate_leaf_distances(is_query, np.ones_like(is_query)):
            np.putmask(squared_distances, components[queries, None] == components[references], np.inf)
            merged_indices = [indices[queries]]
            merged_distances = [distances[queries]]
            # Repeated calls of `argmin` are much faster than a partial sort.
            for _ in range(neighbor_count):
                columns = squared_distances.argmin(1, keepdims=True)
                new_distances = np.sqrt(np.take_along_axis(squared_distances, columns, 1).clip(min=0))
                np.put_along_axis(squared_distances, columns, np.inf, 1)
                is_listed = (references[columns] == merged_indices[0]) & np.isfinite(merged_distances[0])
                merged_indices.append(references[columns])
                merged_distances.append(np.where(is_listed.any(1, keepdims=True), np.inf, new_distances))
            sort_order = np.hstack(merged_distances).argsort(1, kind="stable")[:, :neighbor_count]
            indices[queries] = np.take_along_axis(np.hstack(merged_indices), sort_order, 1)
            distances[queries] = np.take_along_axis(np.hstack(merged_distances), sort_order, 1)
        return Neighbors(indices, distances)

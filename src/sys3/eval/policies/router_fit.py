"""A fitted router as plain arrays, so that the one that is scored can be stored and served."""

from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from sys3.core.settings import Settings

_AS_LISTS = PlainSerializer(lambda array: array.tolist())
Floats = Annotated[np.ndarray, PlainValidator(lambda values: np.asarray(values, float)), _AS_LISTS]
Integers = Annotated[np.ndarray, PlainValidator(lambda values: np.asarray(values, np.int64)), _AS_LISTS]


class Forest(Settings):
    """The nodes of all trees in one row. Both children of a leaf are the leaf itself."""

    roots: Integers
    depth: int
    children: Integers
    """(nodes, 2): up to the threshold, and above it."""
    features: Integers
    thresholds: Floats
    values: Floats

    @classmethod
    def of(cls, regressor: Any) -> "Forest":
        """From scikit-learn's."""
        trees = [estimator.tree_ for estimator in regressor.estimators_]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        children = []
        for root, tree in zip(roots, trees, strict=True):
            own = np.column_stack([tree.children_left, tree.children_right])
            children.append(root + np.where(own < 0, np.arange(len(own))[:, None], own))
        return cls(
            roots=roots,
            depth=max(tree.max_depth for tree in trees),
            children=np.concatenate(children),
            features=np.concatenate([tree.feature.clip(0) for tree in trees]),
            thresholds=np.concatenate([tree.threshold for tree in trees]),
            values=np.concatenate([tree.value[:, :, 0] for tree in trees]),
        )

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        # The thresholds were set between inputs of this precision.
        inputs, rows = inputs.astype(np.float32), np.arange(len(inputs))
        nodes = np.repeat(self.roots[:, None], len(inputs), axis=1)
        for _ in range(self.depth):
            above = inputs[rows, self.features[nodes]] > self.thresholds[nodes]
            nodes = self.children[nodes, above.astype(int)]
        return self.values[nodes].sum(axis=0) / len(nodes)


class RouterFit(Settings):
    """All that a router has learnt. With no `forest`, it predicts the `average` for every problem."""

    modes: tuple[str, ...]
    token_scale: float
    average: Floats
    encoder: str | None = None
    solver: str | None = None
    """The identity of the model whose hidden state it reads. Below, what standardises that."""
    centre: Floats | None = None
    spread: Floats | None = None
    ngrams: Integers | None = None
    weights: Floats | None = None
    forest: Forest | None = None

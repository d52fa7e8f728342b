"""The router predicts the success and cost of each mode and budget, so that one fit serves every price.

Ridge regression condenses the text into a few scores, and small trees map scores and shape counts to
outcomes. Ridge alone gives every irrelevant word some weight, and that noise flips close choices.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.tree import DecisionTreeRegressor

from sys3.core.settings import Settings
from sys3.policies.features import HiddenStates, TextReader, load_encoder
from sys3.policies.table import Policy, Table, Task, imputed, tuning_rows
from sys3.types import Outcome
from sys3.utility import utility

_AS_LISTS = PlainSerializer(lambda array: array.tolist())
Floats = Annotated[np.ndarray, PlainValidator(lambda values: np.asarray(values, float)), _AS_LISTS]
Integers = Annotated[np.ndarray, PlainValidator(lambda values: np.asarray(values, np.int64)), _AS_LISTS]


class Forest(Settings):
    """A random forest as flat arrays over the nodes of all trees. Both children of a leaf are the leaf itself."""

    roots: Integers
    depth: int
    children: Integers
    """(nodes, 2): up to the threshold, and above it."""
    features: Integers
    thresholds: Floats
    values: Floats

    @classmethod
    def of(cls, regressor: Any) -> "Forest":
        """Converts a fitted RandomForestRegressor, so that the forest can be stored as JSON."""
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
    """What a router has learnt. With no `forest`, the router predicts the `average` for every problem."""

    modes: tuple[str, ...]
    token_scale: float
    average: Floats
    encoder: str | None = None
    solver: str | None = None
    """The identity of the model whose hidden state it reads. `centre` and `spread` standardise that state."""
    centre: Floats | None = None
    spread: Floats | None = None
    ngrams: Integers | None = None
    weights: Floats | None = None
    forest: Forest | None = None


PENALTIES = (0.3, 3.0, 30.0)
RIDGE_FOLDS = 4
MAX_LEAVES = 96
MIN_LEAF_PROBLEMS = 10
TREES = 12
MAX_TREE_PROBLEMS = 20_000


def _ridge(vectors: Any, targets: np.ndarray, folds: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The weights, and for each row the prediction of a fit that saw neither the row nor its near-copies."""
    targets = targets - targets.mean(axis=0)
    models = [Ridge(penalty, fit_intercept=False, solver="cholesky") for penalty in PENALTIES]
    splits = [(np.flatnonzero(~held), np.flatnonzero(held)) for held in folds]
    unseen = np.array([cross_val_predict(model, vectors, targets, cv=splits) for model in models])
    best = ((unseen - targets) ** 2).sum(axis=(1, 2)).argmin()
    return models[best].fit(vectors, targets).coef_.T, unseen[best]


def _best_leaf_count(tree: DecisionTreeRegressor, inputs: np.ndarray, targets: np.ndarray) -> int:
    """The number of leaves that gives the least error on held-out rows.

    The tree was grown best split first, so its first 2n − 1 nodes are its n-leaf version, and one fit serves all n.
    """
    visitors = tree.decision_path(inputs).T.tocsr()
    values = tree.tree_.value[:, :, 0]
    predicted = np.tile(values[0], (len(targets), 1))
    errors = [((predicted - targets) ** 2).sum()]
    for left in range(1, len(values), 2):
        for node in (left, left + 1):
            predicted[visitors.indices[visitors.indptr[node] : visitors.indptr[node + 1]]] = values[node]
        errors.append(((predicted - targets) ** 2).sum())
    return 1 + int(np.argmin(errors))


def _targets(table: Table, token_scale: float) -> np.ndarray:
    success, tokens = imputed(table)
    return np.hstack([success, tokens / token_scale])


class FittedRouter(Policy):
    """Predicts with a fit that is given. The latest predictions are kept, since every price asks for them."""

    any_price = takes_budgets = True

    def __init__(self, name: str, fitted: RouterFit, states: HiddenStates | None = None) -> None:
        self.name, self.fitted, self.states = name, fitted, states
        self.reader = TextReader()
        self.last: tuple[Sequence[Task], np.ndarray] | None = None

    def _vectors(self, tasks: Sequence[Task]) -> Any:
        questions, fitted = [task.question for task in tasks], self.fitted
        if fitted.ngrams is not None:
            return self.reader.ngram_vectors(questions, fitted.ngrams)
        if fitted.encoder:
            return self.reader.encoder_vectors(questions, fitted.encoder)
        assert self.states
        return (self.states(tasks) - fitted.centre) / fitted.spread

    def _inputs(self, tasks: Sequence[Task]) -> np.ndarray:
        counts = self.reader.shape_counts([task.question for task in tasks])
        return np.hstack([self._vectors(tasks) @ self.fitted.weights, counts])

    def predict(self, tasks: Sequence[Task]) -> tuple[np.ndarray, np.ndarray]:
        """Expected success and tokens, each (tasks, modes)."""
        if self.fitted.forest is None:
            predicted = np.tile(self.fitted.average, (len(tasks), 1))
        elif self.last is not None and self.last[0] == tasks:
            predicted = self.last[1]
        else:
            predicted = self.fitted.forest.predict(self._inputs(tasks))
            self.last = list(tasks), predicted
        success, tokens = np.hsplit(predicted, 2)
        return success, tokens * self.fitted.token_scale

    def choose(self, tasks: Sequence[Task], price: float) -> Sequence[str]:
        return [self.fitted.modes[mode] for mode in utility(*self.predict(tasks), price).argmax(axis=1)]


class Router(FittedRouter):
    """Reads n-grams, or else an `encoder`'s vectors, or else the solver's hidden `states`."""

    def __init__(
        self,
        name: str = "router",
        encoder: str | None = None,
        seed: int = 0,
        states: HiddenStates | None = None,
    ) -> None:
        super().__init__(name, RouterFit(modes=(), token_scale=1, average=np.zeros(0)), states)
        self.encoder, self.seed = encoder, seed
        if encoder:
            # Loaded now, so that a wrong name is refused before any work.
            load_encoder(encoder)

    def _update_fit(self, **values: Any) -> None:
        self.fitted = self.fitted.model_copy(update=values)

    def _fit_features(self, tasks: Sequence[Task]) -> None:
        if self.states:
            states = self.states(tasks)
            # The vectors are then about as long as the other kinds, and suit the same penalties.
            spread = (states.std(axis=0) + 1e-6) * np.sqrt(states.shape[1])
            self._update_fit(solver=self.states.identity, centre=states.mean(axis=0), spread=spread)
        elif self.encoder:
            self._update_fit(encoder=self.encoder)
        else:
            self._update_fit(ngrams=self.reader.common_ngrams([task.question for task in tasks]))

    def fit(self, train: Table, validation: Table, prices: Sequence[float]) -> None:
        # Tokens then weigh about as much as success, as they do at the prices where routing matters.
        scale = 2 * max(imputed(train).tokens.mean(axis=0).max(), 1) if len(train) else 1
        targets = _targets(train, scale) if len(train) else np.zeros((1, 2 * len(train.modes)))
        self.fitted = RouterFit(modes=train.modes, token_scale=scale, average=targets.mean(axis=0))
        self.last = None
        if len(train) < 3 * MIN_LEAF_PROBLEMS or train.traffic.family_count < RIDGE_FOLDS:
            return

        rng = np.random.default_rng(self.seed)
        self._fit_features(train.tasks)
        parts = np.array_split(rng.permutation(train.traffic.family_count), RIDGE_FOLDS)
        folds = [np.isin(train.traffic.family_numbers, part) for part in parts]
        weights, scores = _ridge(self._vectors(train.tasks), targets, folds)
        self._update_fit(weights=weights)
        inputs = np.hstack([scores, self.reader.shape_counts([task.question for task in train.tasks])])

        held = tuning_rows(train, validation, rng)
        grown = rng.permutation(np.flatnonzero(~held))[:MAX_TREE_PROBLEMS]
        shared = {"min_samples_leaf": MIN_LEAF_PROBLEMS, "random_state": int(rng.integers(2**31))}
        tree = DecisionTreeRegressor(max_leaf_nodes=MAX_LEAVES, **shared).fit(inputs[grown], targets[grown])
        if held.any():
            leaves = _best_leaf_count(tree, inputs[held], targets[held])
        else:
            leaves = _best_leaf_count(tree, self._inputs(validation.tasks), _targets(validation, scale))
        if leaves > 1:
            rows = min(len(train), MAX_TREE_PROBLEMS)
            forest = RandomForestRegressor(TREES, max_leaf_nodes=leaves, max_samples=rows, **shared)
            self._update_fit(forest=Forest.of(forest.fit(inputs, targets)))


THINKING_COSTS = np.geomspace(0.01, 1, 11)
"""What a reply of the longest mode costs, in right answers, at the prices that are tried."""
SHARE_OF_THE_LIMIT = 0.5
"""How much of the allowed drop the router may use. The rest is for noise, since a whole interval must fit."""


def shipping_price(outcomes: Sequence[Outcome], max_accuracy_drop: float, seed: int) -> float | None:
    """The price at which a router saves most on validation problems, among those at which it keeps its accuracy.

    The router stands in for the adapter, which does not exist yet. An oracle would promise more than any model
    can learn. None without validation problems.
    """
    table = Table.from_outcomes([outcome for outcome in outcomes if outcome.split in ("train", "validation")])
    held_out = {outcome.id for outcome in outcomes if outcome.split == "validation"}
    is_held_out = np.array([task.id in held_out for task in table.tasks])
    validation = table.take(is_held_out & table.has_every_mode)
    if not len(validation):
        return None
    prices = [float(f"{cost / max(validation.tokens.mean(axis=0).max(), 1):.2g}") for cost in THINKING_COSTS]
    router, mean = Router(seed=seed), validation.traffic.mean
    router.fit(table.take(~is_held_out), table.take([]), prices)

    least_accuracy = mean(validation.success).max() - SHARE_OF_THE_LIMIT * max_accuracy_drop
    rows, tokens_at = np.arange(len(validation)), {}
    for price in prices:
        chosen = [table.modes.index(mode) for mode in router.choose(validation.tasks, price)]
        if mean(validation.success[rows, chosen]) >= least_accuracy:
            tokens_at[price] = mean(validation.tokens[rows, chosen])
    # Of the prices that save alike, the middle one is furthest from where the choices change.
    alike = [price for price, tokens in tokens_at.items() if tokens <= 1.02 * min(tokens_at.values())]
    return alike[(len(alike) - 1) // 2] if alike else prices[0]

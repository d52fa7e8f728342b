"""A few thousand weights that read a question's bytes and decode a plan, step by step.

At each step only the continuations of legal plans can be chosen. Those are the table's modes: one with no
`steps` is a plan of one step. The decoder maximises expected utility over the price grid directly. An
entropy bonus that fades keeps it from settling on the best fixed mode before it has learned to read.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import compress

import numpy as np
import torch
from torch import nn

from sys3.policies.table import Policy, Table, Task, imputed, tuning_rows
from sys3.utility import utility

MAX_BYTES = 1024
EMBEDDING, CHANNELS, WINDOW = 8, 24, 5
STEPS, BATCH, CHECK_EVERY = 400, 64, 20
LEARNING_RATE, WEIGHT_DECAY = 0.02, 0.1
FIRST_ENTROPY_BONUS, LAST_ENTROPY_BONUS = 0.2, 0.05
TEMPERATURE, SPARSITY = 0.1, 0.002
MAX_TUNING_PROBLEMS = 1000
INFERENCE_BATCH = 512


def _as_bytes(tasks: Sequence[Task]) -> torch.Tensor:
    """Zero-padded. Of a longer question, the start and the end are read."""
    texts = [task.question.encode(errors="replace") for task in tasks]
    half = MAX_BYTES // 2
    texts = [text if len(text) <= MAX_BYTES else text[:half] + text[-half:] for text in texts]
    width = max(1, *map(len, texts))
    padded = bytearray(b"".join(text.ljust(width, b"\0") for text in texts))
    return torch.frombuffer(padded, dtype=torch.uint8).reshape(len(texts), width)


class _Grammar:
    """The legal plans as a tree. A node is a plan's prefix, and an edge is a token: a step, or the end."""

    def __init__(self, plans: Sequence[Sequence[str]]) -> None:
        steps = list(dict.fromkeys(step for plan in plans for step in plan))
        # Modes with the same steps stay apart by having different end tokens.
        spelt = [
            (*map(steps.index, plan), len(steps) + plans[:number].count(plan))
            for number, plan in enumerate(plans)
        ]
        prefixes = sorted({tokens[:length] for tokens in spelt for length in range(len(tokens))})
        uses = torch.zeros(len(prefixes), 1 + max(tokens[-1] for tokens in spelt), len(plans))
        for number, tokens in enumerate(spelt):
            for length, token in enumerate(tokens):
                uses[prefixes.index(tokens[:length]), token, number] = 1
        # Where only one token is legal there is nothing to decide.
        forks = uses.any(dim=2).sum(dim=1) > 1
        self.steps, self.prefixes = len(steps), list(compress(prefixes, forks))
        self.uses = uses[forks][:, uses[forks].any(dim=(0, 2))]
        """(prefixes, tokens, plans): whether the plan takes that token after that prefix."""


class _Network(nn.Module):
    def __init__(self, grammar: _Grammar, mode_tokens: torch.Tensor, typical_length: float) -> None:
        super().__init__()
        self.grammar, self.typical_length = grammar, typical_length
        self.typical_tokens = grammar.uses @ mode_tokens / grammar.uses.sum(dim=2).clamp(min=1)
        self.embedding = nn.Embedding(256, EMBEDDING, padding_idx=0)
        self.convolution = nn.Conv1d(EMBEDDING, CHANNELS, WINDOW, padding="same")
        self.reading = nn.Linear(2 * CHANNELS, CHANNELS)
        self.head = nn.Linear(CHANNELS, 2 * grammar.uses.shape[1])
        self.step_embedding = nn.Embedding(grammar.steps, CHANNELS)
        self.memory = nn.Linear(CHANNELS, CHANNELS, bias=False)

    def _state_after(self, prefix: Sequence[int]) -> torch.Tensor:
        state = torch.zeros(CHANNELS)
        for token in prefix:
            state = (self.memory(state) + self.step_embedding.weight[token]).tanh()
        return state

    def forward(self, text: torch.Tensor, prices: torch.Tensor) -> torch.Tensor:
        """Log-probabilities (prices, questions, plans). Logits are utilities, so any price can be asked."""
        present = (text > 0)[:, None]
        found = self.convolution(self.embedding(text.long()).transpose(1, 2)).relu() * present
        pooled = torch.cat([found.amax(dim=2), found.sum(dim=2) / self.typical_length], dim=1)
        states = torch.stack([self._state_after(prefix) for prefix in self.grammar.prefixes])
        worth, cost = self.head((self.reading(pooled)[:, None] + states).tanh()).chunk(2, dim=2)
        tokens = self.typical_tokens * (1 + cost.tanh())
        logits = utility(worth * TEMPERATURE, tokens, prices[:, None, None, None]) / TEMPERATURE
        illegal = ~self.grammar.uses.any(dim=2)
        next_token = logits.masked_fill(illegal, -torch.inf).log_softmax(dim=3).masked_fill(illegal, 0)
        return next_token.flatten(2) @ self.grammar.uses.flatten(0, 1)

    @torch.no_grad()
    def infer(self, text: torch.Tensor, prices: torch.Tensor) -> torch.Tensor:
        return torch.cat([self(part, prices) for part in text.split(INFERENCE_BATCH)], dim=1)


def _objective(log_shares: torch.Tensor, utilities: torch.Tensor, entropy_bonus: float) -> torch.Tensor:
    return (log_shares.exp() * (utilities - entropy_bonus * log_shares)).sum(dim=2).mean()


def _utilities(table: Table, prices: Sequence[float]) -> torch.Tensor:
    return torch.tensor(utility(*imputed(table), np.array(prices)[:, None, None]), dtype=torch.float32)


class PlanDecoder(Policy):
    name = "plan_decoder"

    def __init__(self, seed: int = 0, steps: Mapping[str, Sequence[str]] | None = None) -> None:
        """`steps` lists the steps of each mode that is a plan."""
        self.seed, self.steps = seed, steps or {}

    def fit(self, train: Table, validation: Table, prices: Sequence[float]) -> None:
        self.modes = train.modes
        self.network = None
        if len(train) < 4 or len(self.modes) < 2:
            return
        rng = np.random.default_rng(self.seed)
        held = tuning_rows(train, validation, rng)
        if held.any():
            train, validation = train.take(~held), train.take(held)
        validation = validation.take(rng.permutation(len(validation))[:MAX_TUNING_PROBLEMS])
        text, utilities, grid = _as_bytes(train.tasks), _utilities(train, prices), torch.tensor(prices)
        tuning_text, tuning_utilities = _as_bytes(validation.tasks), _utilities(validation, prices)

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(rng.integers(2**31)))
            typical_length = max(float((text > 0).sum() / len(text)), 1.0)
            grammar = _Grammar([tuple(self.steps.get(mode) or [mode]) for mode in self.modes])
            mode_tokens = torch.tensor(imputed(train).tokens.mean(axis=0)).float()
            network = _Network(grammar, mode_tokens, typical_length)
        optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        best = -np.inf
        for step, bonus in enumerate(np.geomspace(FIRST_ENTROPY_BONUS, LAST_ENTROPY_BONUS, STEPS), 1):
            rows = torch.from_numpy(rng.integers(len(text), size=BATCH))
            loss = -_objective(network(text[rows], grid), utilities[:, rows], bonus)
            # Pushes whole channels out of use, so that words which tell nothing stop swaying close choices.
            loss = loss + SPARSITY * network.reading.weight.norm(dim=0).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if step % CHECK_EVERY == 0:
                # Smoother than the utility of the decoded modes, where luck would pick the step.
                reached = float(
                    _objective(network.infer(tuning_text, grid), tuning_utilities, LAST_ENTROPY_BONUS)
                )
                if reached >= best:
                    best, self.network = reached, deepcopy(network)

    def choose(self, tasks: Sequence[Task], price: float) -> Sequence[str]:
        if self.network is None:
            return [self.modes[0]] * len(tasks)
        # The likeliest whole plan, which a beam as wide as the tree would find.
        (modes,) = self.network.infer(_as_bytes(tasks), torch.tensor([price])).argmax(dim=2).tolist()
        return [self.modes[mode] for mode in modes]

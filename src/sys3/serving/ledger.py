"""A key's two ledgers, and the only function that changes them.

The hard budget B is grants minus settled spending; reservations are held beside it. The soft allowance κ
follows κ ← κ − cost + ρ (κ_target − κ) with ρ κ_target = the target, and does nothing but set the price.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sys3.serving.forecast import Forecast
from sys3.serving.steps import Act, Grant, Observe, Reflect, Step, StopReason, Target, Think

ANONYMOUS = "(anonymous)"
"""The one account of a gateway that has no keys. It has no hard budget."""

PRICE_BAND = 0.03
"""The grid is spread over κ within this share of κ_target around 0.

At rest, mean cost = target − ρ κ, so this is also the largest steady miss of a reachable target.
"""


class IllegalStep(Exception):
    """A step that the ledger, or the order of a request's steps, does not allow."""


@dataclass(frozen=True, slots=True)
class Account:
    name: str
    granted: int = 0
    spent: int = 0
    reserved: int = 0
    own_target: float | None = None
    allowance: float = 0.0
    target: float | None = None
    """The target that the allowance is steering to: the key's own, or the gateway's."""
    rho: float = 0.0
    forecast: Forecast = field(default_factory=Forecast)

    @property
    def budget(self) -> int | None:
        return None if self.name == ANONYMOUS else self.granted - self.spent

    def can_reserve(self, tokens: int) -> bool:
        return self.budget is None or self.reserved + tokens <= self.budget

    def steering_to(self, target: float | None, rho: float) -> "Account":
        if (target, rho) == (self.target, self.rho):
            return self
        # What was saved or owed against one target means nothing against another.
        forecast = self.forecast.model_copy(update={"usual_debt": 0.0})
        return replace(self, target=target, rho=rho, allowance=0.0, forecast=forecast)


def apply(account: Account, step: Step) -> Account:
    match step:
        case Grant():
            return replace(account, granted=account.granted + step.tokens)
        case Target():
            return replace(account, own_target=step.tokens)
        case Think():
            account = account.steering_to(step.target, step.rho)
            return replace(account, forecast=account.forecast.opened(step.trained_price, step.target))
        case Act(refused=None):
            if not account.can_reserve(step.tokens):
                raise IllegalStep(f"it reserves {step.tokens} tokens, which the budget does not cover")
            return replace(account, reserved=account.reserved + step.tokens)
        case Observe():
            if not step.charged <= step.released <= account.reserved:
                raise IllegalStep("it settles more than was reserved")
            return replace(
                account, reserved=account.reserved - step.released, spent=account.spent + step.charged
            )
        case Reflect() if step.stop:
            allowance = account.allowance
            # A request that was refused or never reached the model earns no allowance.
            if step.tokens and account.target:
                allowance += account.target - account.rho * allowance - step.tokens
            forecast = account.forecast.closed(step.trained_price, step.tokens)
            return replace(account, allowance=allowance, forecast=forecast)
    return account


class Refusals:
    """The trace gets a key's first refusal after each grant. The rest would let it fill the disk for free."""

    def __init__(self) -> None:
        self._granted_then: dict[str, int] = {}

    def is_repeat(self, account: Account, first_act: Act | None) -> bool:
        if first_act is None or first_act.refused != StopReason.BUDGET:
            return False
        repeat = self._granted_then.get(account.name) == account.granted
        self._granted_then[account.name] = account.granted
        return repeat


def price_for(account: Account, prices: Sequence[float], draw: float) -> float:
    """One of the two trained prices around κ's place on the grid. `draw` is uniform in [0, 1)."""
    assert account.target is not None
    allowance = account.allowance - account.forecast.unusual_debt(account.target)
    dearness = 0.5 - allowance / (2 * PRICE_BAND * account.target / account.rho)
    place = min(max(dearness, 0), 1) * (len(prices) - 1)
    return prices[math.floor(place) + (draw < place % 1)]

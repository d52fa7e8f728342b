"""API keys, and each key's account. Only `apply` changes an account.

An account has two balances. The budget is a hard limit: grants minus spending. Each call first reserves the
most that it can cost. The allowance only sets the price. After each request it gains the target, loses the
request's cost, and decays by the share `rho`. The price rises as the allowance falls.
"""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import Field

from sys3.errors import UserError
from sys3.serving.steps import Act, Grant, Observe, Record, Reflect, Step, Target, Think

COST_RATE, USUAL_RATE = 0.05, 0.01
"""The weights of a new value in the moving averages `mean_costs` and `usual_debt`."""


class Forecast(Record):
    """What a key's open requests will do to its allowance once they end.

    The allowance learns a request's cost only at its end. With dozens open at once, a price set from the
    allowance alone swings between the extremes, so the price allows for this forecast (a Smith predictor).
    """

    open_requests: dict[float, int] = Field(default_factory=dict)
    mean_costs: dict[float, float] = Field(default_factory=dict)
    """The mean cost of a request at each trained price. `open_requests` has the same keys."""
    usual_debt: float = 0.0
    """Long requests stay open longer, so some debt is normal; counting it would undershoot the target."""

    def unusual_debt(self, target: float) -> float:
        debts = (n * (self.mean_costs.get(price, target) - target) for price, n in self.open_requests.items())
        return sum(debts) - self.usual_debt

    def opened(self, price: float, target: float | None) -> "Forecast":
        return Forecast(
            open_requests=self.open_requests | {price: self.open_requests.get(price, 0) + 1},
            mean_costs=self.mean_costs,
            usual_debt=self.usual_debt + USUAL_RATE * self.unusual_debt(target) if target else 0.0,
        )

    def closed(self, price: float, cost: int) -> "Forecast":
        mean = self.mean_costs.get(price, cost)
        return Forecast(
            open_requests=self.open_requests | {price: self.open_requests.get(price, 1) - 1},
            mean_costs=self.mean_costs | ({price: mean + COST_RATE * (cost - mean)} if cost else {}),
            usual_debt=self.usual_debt,
        )


ANONYMOUS = "(anonymous)"
"""The one account of a gateway that has no keys. It has no hard budget."""

PRICE_BAND = 0.03
"""The price is lowest at an allowance of PRICE_BAND * target / rho, and highest at the negative of that.

In the long run, the mean cost therefore misses a reachable target by this share at most.
"""


class IllegalStep(Exception):
    """A step that the ledger, or the order of a request's steps, does not allow."""


def require_equal(stored: Mapping[str, object], derived: Mapping[str, object]) -> None:
    for key, value in derived.items():
        if stored[key] != value:
            raise IllegalStep(f"it has {key} = {stored[key]}, but replay derives {value}")


@dataclass(frozen=True)
class Account:
    """A key's balances. The fields are the columns of the store's `accounts` table, in order."""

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
    """The account after `step`."""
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
            reserved, spent = account.reserved - step.released, account.spent + step.charged
            return replace(account, reserved=reserved, spent=spent)
        case Reflect() if step.stop:
            allowance = account.allowance
            # A request that was refused or never reached the model earns no allowance.
            if step.tokens and account.target:
                allowance += account.target - account.rho * allowance - step.tokens
            forecast = account.forecast.closed(step.trained_price, step.tokens)
            return replace(account, allowance=allowance, forecast=forecast)
    return account


def price_for(account: Account, prices: Sequence[float], draw: float) -> float:
    """One of the two trained prices nearest to what the allowance calls for. `draw` is uniform in [0, 1)."""
    assert account.target is not None
    allowance = account.allowance - account.forecast.unusual_debt(account.target)
    position = 0.5 - allowance / (2 * PRICE_BAND * account.target / account.rho)
    place = min(max(position, 0), 1) * (len(prices) - 1)
    return prices[math.floor(place) + (draw < place % 1)]


KEYS_VARIABLE = "SYS3_API_KEYS"
NAME_RULE = "up to 40 letters, digits and _.@- that do not start with sk-"


def is_name(text: str) -> bool:
    return re.fullmatch(r"(?!sk-)[A-Za-z0-9_.@-]{1,40}", text) is not None


def _digest(key: str) -> bytes:
    # Keys are looked up by digest, to rule out a timing attack.
    return hashlib.sha256(key.encode()).digest()


class Keys:
    """Maps API keys to their names. No other code sees a key."""

    def __init__(self, listing: str | None) -> None:
        """`listing` is name:key pairs, split by commas. Several keys may share a name, and so an account."""
        self._names: dict[bytes, str] = {}
        for number, pair in enumerate(listing.strip().removesuffix(",").split(",") if listing else [], 1):
            name, _, key = (part.strip() for part in pair.partition(":"))
            if not is_name(name) or not re.fullmatch(r"[!-~]+", key):
                raise UserError(
                    f"entry {number} of {KEYS_VARIABLE} is not name:key. A name is {NAME_RULE}; "
                    "a key is ASCII with no spaces."
                )
            if self._names.setdefault(_digest(key), name) != name:
                raise UserError(f"entry {number} of {KEYS_VARIABLE} repeats another name's key.")

    @property
    def names(self) -> list[str]:
        return sorted(set(self._names.values()))

    def name_of(self, key: str) -> str | None:
        """The name of the key's account. If no keys are set, every request gets the anonymous account."""
        return self._names.get(_digest(key)) if self._names else ANONYMOUS

"""What `sys3 eval` fitted, as one JSON file for `sys3 serve --router`."""

import json
from pathlib import Path

from sys3.core.run_folder import without_credentials
from sys3.core.settings import Settings, validate
from sys3.core.storage import FORMAT, fingerprint, read_json, write_text
from sys3.errors import UserError, suggest
from sys3.policies.features import STORED_KEYS, Solver
from sys3.policies.router import RouterFit
from sys3.rollout.stopping import StopRule

ROUTER_FOLDER, ROUTER_FILE = "router", "router.json"


class SavedRouter(Settings):
    policy: str
    price: float
    """The default policy and price. They are the report's choice, if this file holds that policy."""
    is_recommended: bool
    prices: tuple[float, ...]
    """Ascending."""
    headline_price: float
    solver: Solver
    is_trained: bool
    """The table was collected from an export."""
    longest_replies: dict[str, int]
    """For each mode, the tokens of its longest reply that was not cut off."""
    fixed: dict[str, StopRule]
    routers: dict[str, RouterFit]
    stop: tuple[StopRule, ...]
    """One rule for each price."""

    @property
    def obstacle(self) -> str | None:
        """Why this router cannot be served, and what to do about that. None if it can be served."""
        if self.is_trained:
            return "the table is of a trained model, which picks its own modes. Serve that with --model."
        known = {mode.name for mode in self.solver.modes}
        if not (lacking := [name for name in self.longest_replies if name not in known]):
            return None
        return (
            f"the table does not say how {', '.join(lacking)} {'is' if len(lacking) == 1 else 'are'} drawn "
            "from the model. Run sys3 eval again with --config FILE, where FILE gives the table's temperature "
            f"and its modes, as in modes: [{{name: {lacking[0]}, instruction: '', thinking: true, "
            f"max_tokens: {self.longest_replies[lacking[0]]}}}]"
        )

    def rules_of(self, policy: str) -> tuple[StopRule, ...]:
        """The policy's rule for each price. A router has none."""
        fitted = dict.fromkeys(self.routers, ()) | ({"stop": self.stop} if self.stop else {})
        known = fitted | {name: (rule,) * len(self.prices) for name, rule in self.fixed.items()}
        if policy in known:
            return known[policy]
        budgets = [name for name, rule in self.fixed.items() if rule.points]
        listed = [name for name in known if name not in budgets]
        listed += [f"budgets from {budgets[0]} to {budgets[-1]}"] if budgets else []
        raise UserError(
            f"the policy '{policy}' is not among those saved: {', '.join(listed)}.{suggest(policy, known)}"
        )

    def save(self, folder: Path) -> None:
        values = self.model_dump() | {
            "solver": without_credentials(self.solver.model_dump(include=STORED_KEYS))
        }
        write_text(
            folder / ROUTER_FILE, json.dumps({"format": FORMAT, "digest": fingerprint(values), **values})
        )

    @classmethod
    def load(cls, folder: Path) -> "SavedRouter":
        """`folder` may also be the report's."""
        paths = (folder / ROUTER_FILE, folder / ROUTER_FOLDER / ROUTER_FILE)
        if (path := next((path for path in paths if path.is_file()), None)) is None:
            raise UserError(f"{folder} has no {ROUTER_FILE}. Give the output_dir of sys3 eval or sys3 run.")
        values = read_json(path)
        if values.pop("digest", None) != fingerprint(values):
            raise UserError(f"{path} has changed since it was scored. Copy it again, or run sys3 eval again.")
        return validate(cls, values)

"""Builds policies from the names in the `policies` setting."""

from collections.abc import Mapping, Sequence

from sys3.config.harness import BUILT_IN_POLICIES, DEFAULT_POLICIES, HarnessSettings
from sys3.core.user_code import load_named
from sys3.errors import UserError, suggest
from sys3.policies.features import HiddenStates
from sys3.policies.router import Router
from sys3.policies.stopping import Rule, Stop, Vote, probed_budgets
from sys3.policies.table import PerWorkload, Policy, Table
from sys3.policies.thompson import Thompson

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_WORKLOADS = 200

AnyPolicy = Policy | Rule
"""Whatever `policies` can name: a `Policy` picks a mode before the reply, and a `Rule` acts on replies."""


def _imported(path: str) -> Policy:
    where, _, name = path.rpartition(":")
    try:
        found = load_named(path, "policy")
    except UserError as error:
        raise UserError(f"{error}{suggest(where, BUILT_IN_POLICIES)}") from None
    try:
        policy = found() if callable(found) else found
    except TypeError as error:
        raise UserError(f"cannot build the policy '{path}' with no arguments: {error}") from None
    if not isinstance(policy, Policy):
        raise UserError(f"'{path}' is not a sys3.policies.Policy.")
    if not hasattr(policy, "name"):
        policy.name = name
    return policy


def _build(
    name: str, seed: int, steps: Mapping[str, Sequence[str]] | None, states: HiddenStates | None
) -> AnyPolicy:
    if name in ("stop", "vote"):
        return Stop() if name == "stop" else Vote(seed)
    if name == PerWorkload.name:
        return PerWorkload()
    kind, _, option = name.partition(":")
    if kind in ("thompson", "thompson_warm"):
        return Thompson(name, option or "counts", kind == "thompson_warm", seed)
    if name == "router:hidden":
        if states is None:
            raise UserError(
                f"the policy '{name}' reads the model that made the table. "
                "Give sys3 eval that model's folder or Hub name as --model_name_or_path."
            )
        return Router(name, seed=seed, states=states)
    if kind == "router":
        return Router(name, DEFAULT_ENCODER if option == "encoder" else option or None, seed)
    if name == "plan_decoder":
        from sys3.policies.plan_decoder import PlanDecoder

        return PlanDecoder(seed, steps)
    return _imported(name)


def build_policies(
    names: Sequence[str],
    seed: int = 0,
    steps: Mapping[str, Sequence[str]] | None = None,
    states: HiddenStates | None = None,
) -> list[AnyPolicy]:
    """Refuses a name that cannot be built, so call it before any long work. `steps` has the steps of each plan."""
    return [_build(name, seed, steps, states) for name in names if not name.startswith("fixed:")]


def suited_to(test: Table, policies: Sequence[AnyPolicy], settings: HarnessSettings) -> list[AnyPolicy]:
    """The policies to score on this table.

    A named rule that the table cannot score is refused. If the user named no policies, per_workload, stop and
    vote are added where the table allows.
    """
    for policy in policies:
        if not isinstance(getattr(policy, "name", None), str):
            raise UserError(f"the policy {type(policy).__name__} needs a 'name'.")
        if isinstance(policy, Rule) and not policy.usable_modes(test):
            raise UserError(f"the policy '{policy.name}' needs {policy.needs}.")
    offered: list[AnyPolicy] = []
    if settings.policies == DEFAULT_POLICIES:
        offered += [PerWorkload()] if 1 < len({task.workload for task in test.tasks}) <= MAX_WORKLOADS else []
        offered += [rule for rule in (Stop(), Vote(settings.seed)) if rule.usable_modes(test)]
    taken = {policy.name for policy in policies}
    policies = [*policies, *(policy for policy in offered if policy.name not in taken)]
    if len(test.modes) > 1:
        return policies
    # One mode leaves a policy nothing to choose, unless it chooses among budgets.
    has_budgets = bool(probed_budgets(test))
    return [each for each in policies if isinstance(each, Rule) or (has_budgets and each.takes_budgets)]

"""`sys3 serve --router`: a policy that `sys3 eval` saved, in front of an untrained model."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from sys3.config.serving import ServeSettings
from sys3.core.manifest import Manifest
from sys3.core.modes import Mode, Sampling
from sys3.core.progress import note, warn
from sys3.core.settings import validate
from sys3.core.storage import fingerprint
from sys3.errors import UserError
from sys3.policies.features import HiddenStates
from sys3.policies.saved import SavedRouter
from sys3.policies.table import Task
from sys3.rollout.machine import Rollout
from sys3.rollout.stopping import StopRule, under_rule
from sys3.serving.protocol import Chat
from sys3.serving.steps import RoutingPolicy
from sys3.types import Problem


def _manifest(saved: SavedRouter, price: float) -> Manifest:
    """Describes the untrained model as a manifest describes a trained one, so that the gateway treats both alike."""
    modes = [mode for mode in saved.solver.modes if mode.name in saved.longest_replies]
    for mode in modes:
        if (longest := saved.longest_replies[mode.name]) > mode.max_cost:
            warn(
                f"the table has '{mode.name}' replies of up to {longest:,} tokens, which its max_tokens of "
                f"{mode.max_tokens:,} would cut off. The report's figures hold only for the table's own cap."
            )
    sampling = saved.solver.model_dump(include=set(Sampling.model_fields))
    return Manifest(
        modes=tuple(modes), prices=saved.prices, headline_price=price, task=saved.solver.task, **sampling
    )


class Routing:
    def __init__(self, folder: Path, settings: ServeSettings) -> None:
        """Loads the policy. Refuses one that could not be served in the way that the report scored it."""
        saved = SavedRouter.load(folder)
        if saved.obstacle:
            raise UserError(f"{folder} cannot be served: {saved.obstacle}")
        policy = settings.policy or saved.policy
        price = saved.price if policy == saved.policy else saved.headline_price
        self.solver, self._fit = saved.solver, saved.routers.get(policy)
        choices = self._fit.modes if self._fit else ()
        budgets = {
            name: saved.fixed[f"fixed:{name}"] for name in choices if name not in saved.longest_replies
        }
        self.route = RoutingPolicy(policy=policy, rules=saved.rules_of(policy), budgets=budgets)
        self.manifest, self.version = _manifest(saved, price), fingerprint(saved.model_dump(), policy)
        modes = {mode.name: mode for mode in self.manifest.modes}
        # A probe runs its mode under a budget, so it needs that mode's cue.
        self.probe_modes = [
            rule.probing(modes[rule.mode], rule.points[0])
            for rule in (*self.route.rules, *budgets.values())
            if rule.points
        ]
        for mode in self.probe_modes:
            if mode.needs_rollout:
                raise UserError(f"{policy} probes '{mode.name}', but a mode with tools cannot be probed.")
            validate(Mode, mode.model_dump())
        if settings.target_tokens and policy in saved.fixed:
            raise UserError(f"--target_tokens steers the price, which {policy} does not heed.")
        if not (policy == saved.policy and saved.is_recommended):
            warn(f"{policy} is not what the report recommends.")
        note(f"The policy is {policy}" + ("." if policy in saved.fixed else f", at price {price:g}."))

        self._model = settings.model
        self._states: HiddenStates | None = None
        # One request at a time and off the event loop, since a router may run a model.
        self._worker = ThreadPoolExecutor(1)

    def warm_up(self) -> None:
        """Loads the model whose hidden states the router reads, so that a missing one stops the start."""
        if self._fit and self._fit.solver:
            collected = self.solver.model_name_or_path
            name = str(self._model or collected)
            self._states = HiddenStates(self.solver.model_copy(update={"model_name_or_path": name}))
            # A folder cannot be checked against a Hub name.
            if self._fit.solver not in (collected, self._states.identity):
                raise UserError(
                    f"{self.route.policy} reads the model that made the table, and {name} does not hold it. "
                    "Give that model's folder as --model."
                )
        self._predictions(Problem("", "Is this a question?", "", system=self.solver.system))

    def _problem(self, chat: Chat) -> Problem:
        problem = chat.problem(self.solver.lang or chat.ask.lang, self.solver.task, self.solver.system)
        return replace(problem, logged=self.solver.logged)

    def _predictions(self, problem: Problem) -> dict[str, tuple[float, float]]:
        if self._fit is None:
            return {}
        from sys3.policies.router import FittedRouter

        history = [turn for turn in problem.history if turn["role"] != "tool"]
        task = Task("", problem.question.strip(), {"system": problem.system or "", "history": history})
        # A FittedRouter caches every question that it reads, so each request gets a new one.
        (success,), (tokens,) = FittedRouter(self.route.policy, self._fit, self._states).predict([task])
        return dict(zip(self._fit.modes, zip(success.tolist(), tokens.tolist(), strict=True), strict=True))

    async def with_predictions(self, chat: Chat) -> Chat:
        """Adds each mode's expected success and tokens. A raw prompt has no place for a mode, and gets none."""
        if chat.raw_prompt or chat.ask.mode or chat.ask.other_model:
            return chat
        loop = asyncio.get_running_loop()
        predictions = await loop.run_in_executor(self._worker, self._predictions, self._problem(chat))
        return replace(chat, ask=chat.ask.model_copy(update={"predictions": predictions}))

    def rollout(self, chat: Chat, mode: Mode, rule: StopRule | None) -> Rollout:
        """Prompts the model for `mode` exactly as collection did."""
        problem = self._problem(chat)
        if rule and (chat.ask.answer_tokens or chat.prefix):
            # A tool call, a schema's answer or a continued reply cannot be probed. A fixed budget still applies.
            is_budget = rule.points and not rule.slopes
            mode, rule = rule.probing(mode, rule.points[0]) if is_budget else mode, None
        rollout = Rollout.instructed(problem, mode)
        return under_rule(rollout, rule, problem) if rule else rollout

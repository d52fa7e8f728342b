"""A recipe: the settings of every stage together."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import NonNegativeInt, SerializerFunctionWrapHandler, model_serializer

from sys3.config.collection import CollectSettings
from sys3.config.data import Source
from sys3.config.harness import HarnessSettings
from sys3.config.training import TrainingSettings
from sys3.core.run_folder import RunFolder
from sys3.core.storage import read_json_or_nothing
from sys3.errors import UserError


class Recipe(HarnessSettings, CollectSettings, TrainingSettings):
    @model_serializer(mode="wrap")
    def _without_default_accuracy_drop(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Stores max_accuracy_drop only if the user gave it, since giving it sets the export's price."""
        values = dump(self)
        if "max_accuracy_drop" not in self.model_fields_set:
            values.pop("max_accuracy_drop", None)
        return values


R = TypeVar("R", bound=Recipe)


class RunConfig(Recipe):
    """A recipe, and the keys with which the demo makes its own problems and base model."""

    chooses_modes: ClassVar[bool] = False
    """True for a command that collects, which gets every listed mode. Other commands get the admitted modes."""

    admission_problems: NonNegativeInt = 0
    """Above 0, every mode is first tried on so many training problems, and the run goes on with those that
    `sys3 modes` admits."""
    demo_solver_steps: NonNegativeInt = 0
    """Above 0, collection first generates arithmetic problems and trains a tiny base model for so many steps."""
    demo_world: Literal["products", "calculator", "overthink", "thinker"] = "products"
    """Which generated task that is. `sys3 demo` starts from the recipe of that world."""

    def with_admitted_modes(self, run: RunFolder) -> Self:
        """The recipe with only the modes that the run admitted. A plan holds its own copy of its steps."""
        record = read_json_or_nothing(run.admission) if self.admission_problems else {}
        if record.get("listed") != [mode.name for mode in self.modes]:
            return self
        modes = tuple(mode for mode in self.modes if mode.name in record["modes"])
        return self.model_copy(update={"modes": modes, "admission_problems": 0})

    def with_demo_inputs(self) -> Self:
        if not (self.demo_solver_steps and self.output_dir):
            return self
        solver, problems = self.output_dir / "solver", self.output_dir / "problems.jsonl"
        given = [Path(source.path) for source in self.data]
        if given not in ([], [problems]) or Path(self.model_name_or_path or solver) != solver:
            raise UserError("the demo makes its own problems and model. For yours, start from another recipe")
        return self.model_copy(
            update={"model_name_or_path": str(solver), "data": [Source(path=str(problems))]}
        )

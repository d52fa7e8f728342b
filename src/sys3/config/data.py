"""Where problems come from, how they are split, and how their replies are scored."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sys3.config.engine import HttpSettings
from sys3.core.instructions import TASKS
from sys3.core.settings import GroupingSettings, OneOrMore, Settings
from sys3.errors import suggest

JUDGE_KEY = "SYS3_JUDGE_API_KEY"


class CodeSettings(Settings):
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    seconds: PositiveInt = 10
    memory_mb: int = Field(default=1024, ge=64)
    processes: int = Field(default=8, ge=1, le=256)
    output_kb: PositiveInt = 1024
    workers: PositiveInt | None = None

    @property
    def shaping(self) -> dict[str, Any]:
        """What can change a verdict."""
        return self.model_dump(exclude={"sandbox", "workers"}, exclude_defaults=True)


class JudgeSettings(HttpSettings):
    model: str | None = None
    rubric: str | None = None
    max_tokens: PositiveInt = 1024
    temperature: NonNegativeFloat = 0.0
    max_concurrency: PositiveInt = 32
    request_timeout: PositiveFloat = 120.0
    max_retries: NonNegativeInt = 4
    plain_api: bool = True

    @property
    def is_set(self) -> bool:
        return bool(self.model or self.base_url)

    @property
    def shaping(self) -> dict[str, Any]:
        """What can change a verdict. The address is left out, since it changes between restarts."""
        return self.model_dump(
            include={"model", "rubric", "temperature", "extra_body"}, exclude_defaults=True
        )


class TaskSettings(Settings):
    grader: str | None = None
    """A custom grader, as module:function or file.py:function. It is called as function(completion, row)."""
    scorer: str | None = None
    """Like grader, but called as function(completions, rows), and returning a score from 0 to 1 for each."""
    code: CodeSettings = CodeSettings()
    """For the task code: sandbox (bubblewrap or none), the limits seconds, memory_mb, processes and
    output_kb, and the number of workers."""
    judge: JudgeSettings = JudgeSettings()
    """For the task judge: model, base_url, rubric, max_tokens, temperature and the openai engine's keys.
    Its API key is SYS3_JUDGE_API_KEY."""
    agreement_mode: str | None = None
    """The baseline: the mode whose replies are the reference where a problem has no gold answer. Defaults to
    as_served, or else the mode with the largest max_tokens."""

    @model_validator(mode="after")
    def _one_way_to_score(self) -> Self:
        given = {"grader": self.grader, "scorer": self.scorer, "judge": self.judge.model}
        if len(named := [key for key, value in given.items() if value]) > 1:
            raise ValueError(
                f"'{named[0]}' scores every problem, so '{named[1]}' would never be used. "
                "To score one source with your own function, give it as that source's task."
            )
        return self

    @property
    def own_function(self) -> str | None:
        """The user's function that scores every problem, whatever its task."""
        return self.grader or self.scorer

    @property
    def reward_changes(self) -> dict[str, Any]:
        """The settings beside `grader` that change a score, where they are set."""
        changes = {"scorer": self.scorer, "code": self.code.shaping, "judge": self.judge.shaping}
        return {key: value for key, value in changes.items() if value}


GoldForm = Literal["letter", "text", "index_from_0", "index_from_1"]


def _task_name(name: str) -> str:
    if name not in TASKS and ":" not in name:
        raise ValueError(f"'{name}' is not {', '.join(TASKS)} or file.py:function.{suggest(name, TASKS)}")
    return name


TaskKey = Annotated[str, AfterValidator(_task_name)]


class WorkloadSettings(Settings):
    """What a user says about a workload, in place of what sys3 would pick."""

    task: TaskKey | None = None
    name: str | None = None
    """Workloads that are given one name become one."""
    database: str | None = None


class Source(Settings):
    """A file, folder or Hub data set of problems. A bare string stands for `path`.

    A column may be a dotted path, such as question.stem.
    """

    path: str = Field(min_length=1)
    """A file; or a folder, a short name such as gsm8k or OWNER/NAME[/CONFIG] on the Hub, which take :SPLIT."""
    task: TaskKey | None = None
    """answer, choice, code, json, tool_call, sql, instructions, judge, agreement, or your own scorer as
    file.py:function. By default a row's own `task`, or else the task that fits the row's shape."""
    name: str | None = None
    """What the report calls the source. Defaults to the name of the file, folder or data set."""
    question: Annotated[tuple[str, ...], OneOrMore] = ()
    """The question's column, or several to join."""
    answer: str | None = None
    """The answer's column."""
    options: Annotated[tuple[str, ...], OneOrMore] = ()
    """The column of a multiple-choice row's options, or one column for each."""
    answer_is: GoldForm | None = None
    """How the answer names an option, where the rows leave that open."""
    id: str | None = None
    """The id's column."""
    group: str | None = None
    """A column whose equal values keep rows in one split. Defaults to source_seed."""
    lang: str | None = None
    """The language of rows that name none."""
    system: str | None = None
    """The system prompt of rows that have none. In it, {labels} stands for a list of the distinct answers."""
    max_problems: PositiveInt | None = None
    """Use only a fair sample of so many of its rows, to set the mix of several sources."""
    header: Annotated[tuple[str, ...], OneOrMore] = ()
    """The column names of a CSV or TSV file that has no header line."""
    database: str | None = None
    """For the task sql: the SQLite file or .sql script of rows that name none."""
    workloads: dict[str, WorkloadSettings] = Field(default_factory=dict)
    """A task, name or database for each workload whose name starts with the key."""
    labels: str | None = None
    """For a log: a file with the columns id and answer, which gives some requests their right answers."""
    model: str | None = None
    """For a log of several models: read only the requests that were sent to this one."""
    teach_answers: bool = False
    """For golds that are a whole reply, such as labels or queries: SFT is taught them in place of samples."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"path": str(value)} if isinstance(value, str | Path) else value


Sources = Annotated[list[Source], OneOrMore]


class DataSettings(TaskSettings, GroupingSettings):
    data: Sources = Field(default_factory=list)
    """Problem sources: files, folders, short names (gsm8k, vi-gsm8k, math, math500, svamp, mawps,
    generated-sums), Hub names, or mappings with path, task and column names."""
    validation_data: Sources = Field(default_factory=list)
    """Sources of validation problems. Without them, a share of `data` is held out."""
    test_data: Sources = Field(default_factory=list)
    """Sources of test problems. Without them, a share of `data` is held out."""
    skip_bad_rows: bool = False
    """Name each broken row and go on without it, instead of stopping at the first."""
    system: str | None = None
    """The system prompt of problems whose row and source give none."""
    validation_fraction: float = Field(0.1, ge=0, le=1)
    """The share held out for validation from a source that has no validation rows."""
    test_fraction: float = Field(0.2, ge=0, le=1)
    """The share held out for the test from a source that has no test rows."""
    split_ignores_passages: bool = True
    """Questions that share only a passage, such as a schema, are not near-copies. sys3 sets this to false for a
    stored run that was split without this rule, so that the run keeps its splits."""
    max_train_problems: NonNegativeInt | None = None
    """Use only so many training problems. A larger slice contains a smaller one."""
    max_validation_problems: NonNegativeInt | None = None
    """Use only so many validation problems."""
    max_test_problems: NonNegativeInt | None = None
    """Use only so many test problems."""
    model_name_or_path: str | None = None
    """If this is an export, what it was trained on stays out of the held-out splits."""
    old_per_new: NonNegativeFloat = 1.0
    """When training from an export: problems of its earlier runs to mix in for each new one, and at least
    200 in each split. 0 mixes in none."""

    @model_validator(mode="after")
    def _fractions_fit(self) -> Self:
        if self.validation_fraction + self.test_fraction > 1:
            raise ValueError("validation_fraction and test_fraction add up to more than 1")
        return self


def grpo_only_count(train_problems: int, share: float) -> int:
    """At least one for GRPO, and one for SFT."""
    return min(max(1, round(share * train_problems)), max(0, train_problems - 1)) if share else 0

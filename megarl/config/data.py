"""The config sections that describe prompts and rewards."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)

from megarl.config.rollout import TopK, TopP
from megarl.config.section import Section

PLACEHOLDER = "{prompt}"


def _either(forms: str) -> WrapValidator:
    """A validator that gives one message for a key with several forms. Pydantic would give one for each."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            if value not in ("", [], {}):
                return handler(value)
        except ValidationError:
            pass
        raise ValueError(f"should be {forms}")

    return WrapValidator(validate)


class HeldOutSet(Section):
    """A held-out set with settings of its own. Those that are null are the section `eval`'s."""

    path: str
    samples: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    max_new_tokens: PositiveInt | None = None


type Files = Annotated[
    str | list[str] | dict[str, PositiveFloat], _either("a path, a list of paths, or {path: positive weight}")
]
type NamedFiles = Annotated[
    str | list[str] | dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], str | HeldOutSet] | None,
    _either(
        "a path, a list of paths, or {name: path} with names of letters, digits, _ . and -. "
        "In place of a path, {path: ...} may also have samples, temperature, top_p, top_k and max_new_tokens"
    ),
]
type Rewards = Annotated[str | dict[str, float], _either("a function, or {function: weight}")]


class DataConfig(Section):
    """`data`: where prompts come from, and how a row becomes one."""

    train: Files
    """Training prompts: a JSONL, JSON, Parquet or CSV file, a list of them, or `{path: weight}`."""
    eval: NamedFiles = None
    """Held-out prompts: a file, or several sets as a list or as `{name: path}`.
    `{name: {path: ..., samples: 16}}` gives a set its own sampling settings."""
    prompt_key: str = "prompt"
    """The column that holds text or chat messages. At this default, the usual other names are tried too."""
    label_key: str = "label"
    """The column, or dotted path, of the label. At this default, the usual other names are tried too."""
    id_key: str | None = "id"
    """The column that names a row in logs. With null, rows are named by their numbers."""
    tools_key: str | None = "tools"
    """The column of tool schemas that the chat template shows to the model. With null there is none."""
    answered: bool = False
    """Messages may end with the assistant's, which is taken off as the answer. Always true for `sft`."""
    apply_chat_template: bool = True
    """With false, a prompt's text is given to the model as it is, for prompts that are templated already."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    prompt_template: str = PLACEHOLDER
    """Text around the prompt, or around its last user message, with `{prompt}` in that one's place."""
    chat_template_args: dict[str, Any] = {}
    """Further arguments of the chat template, as `{enable_thinking: false}`."""
    max_prompt_tokens: PositiveInt | None = None
    """Skip longer training prompts. With null, only those that leave no room for a response."""

    @field_validator("prompt_template")
    @classmethod
    def _has_a_place(cls, template: str) -> str:
        if PLACEHOLDER not in template:
            raise ValueError(f"should hold {PLACEHOLDER}")
        return template

    @model_validator(mode="after")
    def _templated_if_it_matters(self) -> Self:
        if not self.apply_chat_template and (self.system_prompt or self.chat_template_args):
            raise ValueError("data.system_prompt and data.chat_template_args need data.apply_chat_template")
        return self


class CodeConfig(Section):
    """`reward.code`: where the built-in `code` reward runs programs, and their limits."""

    runner: Literal["bubblewrap", "service", "unconfined"] = "bubblewrap"
    """Where programs run. `unconfined` gives them your files and your network."""
    url: str | None = None
    """The address of the `service`."""
    seconds: PositiveInt = 6
    """Processor time for one test case."""
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    """MiB of memory for one test case."""
    output_mb: PositiveInt = 16
    """MiB that one test case may print, and that it may write to its /tmp."""
    cases_per_request: PositiveInt = 20
    """Test cases in one request to the `service`."""

    @model_validator(mode="after")
    def _a_service_has_an_address(self) -> Self:
        if (self.runner == "service") != bool(self.url):
            raise ValueError("reward.code.url and reward.code.runner: service go together")
        return self


class RewardConfig(Section):
    """`reward`: the functions that score responses, and the processes that run them."""

    function: Rewards | None
    """`math`, `code`, `pkg.module:fn`, `file.py:fn` or a URL; or a weighted sum, as `{function: weight}`.
    SFT, distillation, and an agent or a rollout function that gives its own reward need none."""
    by_source: dict[str, Rewards] = {}
    """What takes the place of `function` for the rows of each `data_source`."""
    kwargs: dict[str, Any] = {}
    """Further arguments, each given to those of your functions that take it."""
    timeout: PositiveFloat = 60.0
    """Seconds that one function may take over one response."""
    failure_score: float | None = None
    """The training reward of a response that could not be scored. With null it is not trained on."""
    max_failures_in_a_row: PositiveInt = 64
    """End the run when one function has failed on this many responses in a row, in at least 8 groups."""
    processes: PositiveInt | None = None
    """Reward processes for each function and rollout worker; null is one for each core, at most 16."""
    concurrency: PositiveInt = 64
    """Responses that each process has in hand at once, if its function is async or remote."""
    memory_mb: PositiveInt | None = 4096
    """MiB that a process may take beyond what it holds once its function is imported."""
    retries: NonNegativeInt = 2
    """Retries of a request to a remote reward or code service that fails."""
    token_variable: str | None = None
    """The environment variable that holds a bearer token for those requests."""
    code: CodeConfig = CodeConfig()

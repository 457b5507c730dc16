"""The checks of the reward that are made before the run starts: it loads, and the rows have what it takes."""

from collections.abc import Iterator, Sequence

from megarl.config.data import RewardConfig
from megarl.data.columns import listed
from megarl.data.files import Prompt, PromptFile
from megarl.errors import MegarlError
from megarl.rewards.code.cases import read_tests
from megarl.rewards.function import choice_for, function_names, load_function, weights_of
from megarl.rewards.maths import UnmarkedSolution, is_prose, read_label
from megarl.rewards.signatures import UserFunction

# How many labels of each file are checked for `math`. A million would delay the start, and a bad label
# further on still shows, as an error of the reward.
_MATH_ROWS = 20_000


def reward_problems(config: RewardConfig, files: Sequence[PromptFile]) -> list[str]:
    """A message for each reward function that cannot be loaded, or that the prompts do not suit."""
    problems, functions = [], {}
    for name in function_names(config):
        try:
            functions[name] = load_function(name, config)
        except MegarlError as error:
            key = "reward.function" if name in weights_of(config.function) else "reward.by_source"
            problems.append(f"{key}: {error}")
    if not problems:
        unused = config.kwargs.keys() - {key for function in functions.values() for key in function.kwargs}
        problems += [
            f"reward.kwargs.{key} is not an argument of any reward function" for key in sorted(unused)
        ]
    if not problems and (config.by_source or "code" in functions):
        return list(_row_problems(config, functions, files))
    if not config.by_source:  # Every function then scores every row, so each file must have its columns.
        for name, function in functions.items():
            for file in files:
                problems += [
                    f"reward.function: {name} {problem}" for problem in _file_problems(function, file)
                ]
    if not problems and "math" in functions:
        return list(_row_problems(config, functions, files, most=_MATH_ROWS))
    return problems


def _file_problems(function: UserFunction, file: PromptFile) -> Iterator[str]:
    """Yield a message for each required argument of the function that some row of the file lacks."""
    if function.label_argument and (where := file.lacks_label()):
        yield f"takes `{function.label_argument}`, but {where}; set data.label_key"
    for column in function.columns:
        if where := file.lacks(column):
            yield f"takes `{column}`, but {where}"


def _row_problems(
    config: RewardConfig,
    functions: dict[str, UserFunction],
    files: Sequence[PromptFile],
    most: int | None = None,
) -> Iterator[str]:
    """Yield the problem of the first row that its functions cannot score, among `most` rows of each file.

    This reads every row again, so it is used only where the file's columns do not tell: when a row picks its
    function, or its label must be parsed.
    """
    sources = set()
    for file in files:
        maths_rows, wordy = 0, []
        for number in range(len(file))[:most]:
            prompt = file[number]
            sources.add(str(prompt.row.get("data_source")))
            names = choice_for(config, prompt.row)
            problems = (_row_problem(name, functions[name], prompt) for name in names)
            if problem := next(filter(None, problems), None):
                yield f"reward: {file.place(number)}: {problem}"
                return
            maths_rows += "math" in names
            if "math" in names and _is_wordy(prompt):
                wordy.append(number)
        # A few answers in words are usual. If most labels are, the column holds solutions.
        if len(wordy) > maths_rows / 2:
            yield f"reward: {file.place(wordy[0])}: {UnmarkedSolution(file[wordy[0]].label)}"
    if files and config.by_source and not sources & config.by_source.keys():
        yield f"reward.by_source: no row has any of these as its data_source, only {listed(sources)}"


def _row_problem(name: str, function: UserFunction, prompt: Prompt) -> str | None:
    if function.label_argument and prompt.label in (None, ""):
        return f"{name} takes a label, and the row has none; set data.label_key"
    if missing := [column for column in function.columns if column not in prompt.row]:
        return f"{name} takes `{missing[0]}`, and the row has none"
    try:
        if name == "code":
            read_tests(prompt.label, prompt.row)
        elif name == "math":
            read_label(prompt.label)
    except UnmarkedSolution:
        return None  # Its group is dropped and listed when it is drawn.
    except (MegarlError, ValueError) as error:
        return str(error)
    return None


def _is_wordy(prompt: Prompt) -> bool:
    """Whether the row's label for `math` is prose, in which no answer is marked."""
    try:
        return all(is_prose(parts[0]) for parts in read_label(prompt.label))
    except UnmarkedSolution:
        return True

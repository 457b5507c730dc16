"""The public surface of the megarl that is importable, as flat facts that can be compared between releases.

`python -m tests.support.surface > tests/released.json` pins it for a new release.
"""

import asyncio
import dataclasses
import enum
import inspect
import json
import pkgutil
import re
import typing
from pathlib import Path

import typer

from megarl.agents.gateway.server import Gateway
from megarl.cli import app
from megarl.config.agent import GatewayConfig
from megarl.config.validation import keys, validate
from megarl.records import Draw
from megarl.rollout.buffer import Entry

DOCS = Path(__file__).resolve().parents[2] / "docs"
# A fact about what a user must supply. Its list may shrink, but never grow.
REQUIRES = "requires"
# A buffer only reads an entry, and only these fields.
_ENTRY_FIELDS = ("draw", "oldest_version", "lengths", "rewards")
_SMALLEST_JOB = {"model": {"path": "m"}, "data": {"train": "t"}, "reward": {"function": "math"}}


def surface():
    """For each part of the surface, {what a fact is about: its value}."""
    return {
        "python": dict(fact for name in public_names() for fact in _object_facts(name)),
        "config": dict(_config_facts()),
        "commands": dict(_command_facts()),
        "gateway": dict.fromkeys(asyncio.run(_gateway_routes()), True),
        "metrics": dict.fromkeys(documented_metrics(), True),
    }


def broken_facts(released, current):
    """A line for each released fact that no longer holds. An addition breaks one only if required."""
    for subject, value in released.items():
        if subject not in current:
            yield f"{subject} is gone"
        elif subject.endswith(REQUIRES):
            if added := sorted(set(current[subject]) - set(value)):
                yield f"{subject} {added}, and did not"
        elif current[subject] != value:
            yield f"{subject} was {value!r}, and is {current[subject]!r}"


def public_names():
    """The Python names in the manual's table of the public surface."""
    section = (DOCS / "architecture.md").read_text().partition("## The public surface")[2]
    return re.findall(r"`(megarl[\w.]+)`", "\n".join(re.findall(r"(?m)^\|.*", section)))


def documented_metrics():
    """The names in the first column of the manual's tables of metrics."""
    first_cells = re.findall(r"(?m)^\|([^|]*)", (DOCS / "metrics.md").read_text())
    return re.findall(r"`(\w+/[^`]+)`", " ".join(first_cells))


def _object_facts(name):
    target = pkgutil.resolve_name(name)
    yield name, "module" if inspect.ismodule(target) else "class" if inspect.isclass(target) else "function"
    if inspect.isfunction(target):
        yield from _signature_facts(name, target)
    elif target is Entry:
        fields = [field.name for field in dataclasses.fields(Entry)]
        yield from ((f"{name}.{field}", True) for field in fields if field in _ENTRY_FIELDS)
    elif target is Draw:  # it is unpacked and sorted as a tuple, so a further field would be a change
        yield f"{name} fields", list(Draw._fields)
    elif inspect.isclass(target) and not issubclass(target, Exception):
        yield from _class_facts(name, target)


def _class_facts(name, cls):
    methods = {
        method: function
        for method, function in vars(cls).items()
        if inspect.isfunction(function) and (not method.startswith("_") or method in ("__len__", "__iter__"))
    }
    if typing.Protocol in cls.__bases__:
        yield f"{name} {REQUIRES}", sorted(methods)
    else:
        yield from _signature_facts(name, cls)  # a record's fields are its constructor's parameters
    for method, function in methods.items():
        yield from _signature_facts(f"{name}.{method}", function)


def _signature_facts(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"{name}() {REQUIRES}", required
    if inspect.isfunction(function):
        yield f"{name}() is async", inspect.iscoroutinefunction(function)
    for position, parameter in enumerate(parameters):
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{name}({parameter.name}) by keyword", True
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name}) position", position
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}) default", repr(parameter.default)


def _config_facts():
    on_cpu, on_gpu = (
        validate(_SMALLEST_JOB | {"run": {"dir": "d", "device": device}}).config.model_dump(mode="json")
        for device in ("cpu", "cuda")
    )
    fields = dict(keys())
    yield f"a config {REQUIRES}", [key for key, field in fields.items() if field.is_required()]
    for key, field in fields.items():
        is_section = any(other.startswith(f"{key}.") for other in fields)
        if is_section or field.is_required():
            yield f"{key} is a key", True
        else:
            defaults = [_look_up(values, key, field) for values in (on_cpu, on_gpu)]
            yield f"{key} default on a CPU and on a GPU", defaults
        yield from ((f"{key} takes {choice}", True) for choice in _choices(field.annotation))


def _look_up(values, key, field):
    for part in key.split("."):
        if values is None:  # the section is off by default
            return field.default
        values = values[part]
    return values


def _choices(annotation):
    """The values of every `Literal` and enumeration within a type."""
    annotation = getattr(annotation, "__value__", annotation)  # a `type` statement's alias
    if isinstance(annotation, enum.EnumType):
        return [member.value for member in annotation]
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for argument in typing.get_args(annotation) for choice in _choices(argument)]


def _command_facts():
    root = typer.main.get_command(app)
    commands = {"megarl": root} | {f"megarl {name}": command for name, command in root.commands.items()}
    for name, command in commands.items():
        shown = [parameter for parameter in command.params if not parameter.hidden]
        arguments = [parameter for parameter in shown if parameter.param_type_name == "argument"]
        required = []
        for parameter in shown:
            is_argument = parameter in arguments
            spellings = [f"argument {arguments.index(parameter)}"] if is_argument else parameter.opts
            required += spellings[:1] if parameter.required else []
            for spelling in spellings + parameter.secondary_opts:
                yield f"{name} {spelling} takes a value", not getattr(parameter, "is_flag", False)
                yield f"{name} {spelling} repeats", parameter.multiple or parameter.nargs == -1
                yield f"{name} {spelling} default", repr(parameter.default)
                for choice in _choices(parameter.type_descriptor.annotation):
                    yield f"{name} {spelling} takes {choice}", True
        yield f"{name} {REQUIRES}", required


async def _gateway_routes():
    gateway = Gateway(GatewayConfig(), "model", None, None)
    await gateway.start()
    routes = [f"{route.method} {route.resource.canonical}" for route in gateway._runner.app.router.routes()]
    await gateway.close()
    return routes


def as_json(parts):
    """One fact to a line, so that a change to the pin is easy to review."""
    blocks = [
        f'"{part}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in facts.items())
        + "\n}"
        for part, facts in parts.items()
    ]
    return "{" + ",\n".join(blocks) + "}"


if __name__ == "__main__":
    print(as_json(surface()))

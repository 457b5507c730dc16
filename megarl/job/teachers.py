"""The checks of a run's teachers that are made before anything starts."""

from collections.abc import Iterator
from pathlib import Path

from megarl.config.schema import Config
from megarl.config.teacher import TeacherSource
from megarl.errors import MegarlError
from megarl.models import Architecture, read_architecture
from megarl.rollout.checks import block_problems
from megarl.sampling.tokenizer import load_tokenizer
from megarl.weights.formats.torch_dist import is_checkpoint
from megarl.weights.source import resolve_model


def teacher_architectures(config: Config) -> dict[str, Architecture]:
    """The architecture of each teacher that megarl serves, by its name."""
    served = {name: teacher for name, teacher in config.teacher.pools.items() if not teacher.urls}
    return {
        name: read_architecture(resolve_model(str(each.path), weights=False)) for name, each in served.items()
    }


def teacher_problems(config: Config, architecture: Architecture, *, tokenizers: bool) -> Iterator[str]:
    """Yield what rules out each teacher. With `tokenizers`, their vocabularies are compared too."""
    keys = {"teacher": config.teacher} | {
        f"teacher.by_source.{k}": v for k, v in config.teacher.by_source.items()
    }
    for key, teacher in keys.items():
        if teacher.servers.urls:
            yield f"{key}.servers.urls is not used; set {key}.urls"
        if teacher.servers.quantization:
            yield f"{key}.servers.quantization is not used: a teacher is served as its files have it"
        if not (teacher.path or teacher.urls) and teacher is not config.teacher:
            yield f"{key} needs a path or urls"
        try:
            if teacher.path:
                yield from (
                    f"{key}.path: {each}" for each in _problems(config, architecture, teacher, tokenizers)
                )
        except MegarlError as error:
            yield f"{key}.path: {error}"


def _problems(
    config: Config, student: Architecture, teacher: TeacherSource, tokenizers: bool
) -> Iterator[str]:
    folder = resolve_model(str(teacher.path), weights=False)
    architecture = read_architecture(folder)
    if not teacher.urls:
        if is_checkpoint(folder):
            yield "a server cannot read a Megatron checkpoint; run `megarl convert` on it"
        yield from (
            each.replace("rollout.servers", "servers")
            for each in block_problems(teacher.servers, architecture)
        )
    if architecture.vocab_size < student.vocab_size:
        yield f"its vocabulary has {architecture.vocab_size} tokens, and the student's {student.vocab_size}"
    elif tokenizers:
        own = resolve_model(config.model.path, weights=False)
        ours, theirs = _vocabulary(config, student, own), _vocabulary(config, architecture, folder)
        if differing := sorted((n, token) for token, n in ours.items() if theirs.get(token) != n):
            number, token = differing[0]
            yield f"its vocabulary is not the student's, in which token {number} is {token!r:.40}"


def _vocabulary(config: Config, architecture: Architecture, folder: Path) -> dict[str, int]:
    return dict(load_tokenizer(config, architecture, folder).pretrained.get_vocab())

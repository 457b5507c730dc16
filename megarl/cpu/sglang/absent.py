"""Placeholders for the native packages that SGLang imports at start-up, but does not use on this CPU."""

import functools
import importlib.abc
import importlib.machinery
import sys
import types

_ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class _Absent(types.ModuleType):
    """A placeholder for a missing package. Any name can be imported from it, but calling one raises."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *_: object, **__: object) -> None:
        raise RuntimeError(f"{self.__name__} is not available on a CPU")


class _AbsentImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers each import of a package in `_ABSENT`, or of its submodules, with a placeholder."""

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        if any(name == root or name.startswith(f"{root}.") for root in _ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


@functools.cache
def hide_native_packages() -> None:
    """Let SGLang's modules be imported without its native packages. That is enough to use its parsers."""
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # the answer is cached, so the placeholder is not taken for the real thing
    sys.meta_path.insert(0, _AbsentImporter())

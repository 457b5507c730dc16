"""The optional packages that a job needs, and how to install each. Nothing here imports them."""

import importlib.util
from dataclasses import dataclass

from megarl.cluster.gpus import local_gpus
from megarl.config.schema import Config
from megarl.models import Architecture


@dataclass(frozen=True)
class Package:
    """A package that only some jobs need."""

    title: str
    module: str
    remedy: str

    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    def problems(self, reason: str) -> list[str]:
        """One line with the remedy if it is missing, and otherwise none. `reason` is what asks for it."""
        if self.installed():
            return []
        return [f"{reason} needs {self.title}, which this machine lacks: {self.remedy}"]


SGLANG_CPU = Package("SGLang", "sglang", "install megarl's extra `cpu`, and run `megarl setup`")
SGLANG_CUDA = Package(
    "SGLang", "sglang", "install megarl's extra `cuda-base`, which is step 1 of docs/install.md"
)
SGLANG_KERNELS = Package(
    "SGLang's CUDA kernels",
    "sgl_kernel",
    "install megarl's extra `cuda-base`, which is step 1 of docs/install.md; `megarl setup` is for CPUs",
)
TRANSFORMER_ENGINE = Package(
    "Transformer Engine",
    "transformer_engine",
    "install megarl's extra `cuda` in the two steps of docs/install.md, or set learner.backend=torch",
)
FLASH_ATTENTION = Package(
    "flash-attn", "flash_attn_2_cuda", "install flash-attn 2, or set learner.backend=torch"
)
DEEPEP = Package("DeepEP", "deep_ep", "install DeepEP, or set learner.dispatcher=alltoall")
MEMORY_SAVER = Package(
    "torch_memory_saver",
    "torch_memory_saver",
    "it comes with SGLang in megarl's extra `cuda-base`, which is step 1 of docs/install.md",
)
RESILIENCY_EXT = Package(
    "nvidia-resiliency-ext",
    "nvidia_resiliency_ext",
    "install megarl's extra `background`, which needs glibc 2.39, or set checkpoint.background=false",
)


def server_packages(device: str) -> list[Package]:
    """What a rollout server on `device` needs."""
    return [SGLANG_CUDA, SGLANG_KERNELS] if device == "cuda" else [SGLANG_CPU]


def needed_packages(config: Config) -> dict[Package, str]:
    """The optional packages that this job needs on the learner's machine, each with what asks for it."""
    needed: dict[Package, str] = {}
    if config.own_servers and not config.cluster.ray_address:  # or they run elsewhere
        needed |= dict.fromkeys(server_packages(config.run.device), f"a server on {config.run.device}")
    if config.learner.backend == "transformer_engine":
        needed[TRANSFORMER_ENGINE] = "learner.backend: transformer_engine"
        # cuDNN takes packed sequences only from Hopper on.
        if config.run.device == "cuda" and any(gpu.capability < (9, 0) for gpu in local_gpus()):
            needed[FLASH_ATTENTION] = "Transformer Engine on a GPU older than the H100"
    if config.learner.dispatcher == "deepep":
        needed[DEEPEP] = "learner.dispatcher: deepep"
    if config.cluster.colocate and config.run.device == "cuda":
        needed[MEMORY_SAVER] = "cluster.colocate"
    if config.checkpoint.background:
        needed[RESILIENCY_EXT] = "checkpoint.background"
    return needed


def package_problems(config: Config) -> list[str]:
    """One line for each package that this job needs and this machine lacks, with its remedy."""
    return [line for package, reason in needed_packages(config).items() for line in package.problems(reason)]


def model_packages(architecture: Architecture, device: str) -> list[Package]:
    """The packages whose kernels the learner needs for this model's blocks."""
    needed = dict.fromkeys(each for block in architecture.distinct_blocks for each in block.gpu_packages)
    packages = [
        Package(title, module, f"install megarl's extra `{extra}`") for title, module, extra in needed
    ]
    return packages if device == "cuda" else []

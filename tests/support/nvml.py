"""A stand-in for the NVIDIA driver's NVML, for rehearsing what megarl does on a machine with GPUs."""

import types

import pynvml

H100 = ("NVIDIA H100 80GB HBM3", 81559 << 20, (9, 0))
B200 = ("NVIDIA B200", 183359 << 20, (10, 0))


def pretend_gpus(monkeypatch, cards, *, cuda=13000, mode=pynvml.NVML_COMPUTEMODE_DEFAULT):
    """Make NVML show these cards, all visible. Card `n` has the UUID `GPU-n0`, and a handle is an index."""
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.65.06",
        "nvmlSystemGetCudaDriverVersion": lambda: cuda,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}0",
        "nvmlDeviceGetComputeMode": lambda index: mode,
        "nvmlDeviceGetName": lambda index: cards[index][0],
        "nvmlDeviceGetMemoryInfo": lambda index: types.SimpleNamespace(total=cards[index][1]),
        "nvmlDeviceGetCudaComputeCapability": lambda index: cards[index][2],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def pretend_failure(monkeypatch, code):
    """Make NVML fail to start, with this error code."""

    def fail():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)

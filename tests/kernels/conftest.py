import os

import pytest

from tests.kernels.cases import Where

PLACES = [
    pytest.param(Where("torch", "cpu"), id="torch-cpu"),
    pytest.param(Where("torch", "cuda"), id="torch-cuda", marks=pytest.mark.gpu),
]
# Triton reads this variable on import, so test_triton_interpreter.py sets it for a process of its own.
if os.environ.get("TRITON_INTERPRET") == "1":
    PLACES.append(pytest.param(Where("triton", "cpu"), id="triton-interpreted"))
else:
    PLACES.append(pytest.param(Where("triton", "cuda"), id="triton-cuda", marks=pytest.mark.gpu))


@pytest.fixture(params=PLACES, scope="session")
def where(request):
    return request.param

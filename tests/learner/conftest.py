import functools
import json

import pytest
import torch

from tests.support.models import make_model


@pytest.fixture(autouse=True)
def one_thread():
    """The oracle's operations are tiny, and on a busy machine its threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the folder of a tiny model, each made once."""

    @functools.cache
    def make(family, overrides):
        return make_model(family, tmp_path_factory.mktemp(family), **json.loads(overrides))

    return lambda family, **overrides: make(family, json.dumps(overrides))

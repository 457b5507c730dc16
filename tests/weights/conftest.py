import functools
import json
import shutil

import pytest

from tests.support.models import make_model


@pytest.fixture(scope="session")
def shared_model(tmp_path_factory):
    """Gives the folder of a tiny model that tests only read."""

    @functools.cache
    def make(family, options):
        return make_model(family, tmp_path_factory.mktemp(family), **json.loads(options))

    return lambda family, **options: make(family, json.dumps(options))


@pytest.fixture
def folder(shared_model, tmp_path):
    """A tiny DeepSeek-V3 that a test may damage."""
    return shutil.copytree(shared_model("deepseek_v3"), tmp_path / "source")

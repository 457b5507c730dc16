import json

import pytest

from megarl.models import read_architecture
from tests.support.models import FAMILIES


@pytest.fixture
def read(tmp_path):
    """Gives the architecture of a tiny model's config.json, with some of its values changed."""

    def architecture(family, **changes):
        values = FAMILIES[family].values(**changes)
        (tmp_path / "config.json").write_text(json.dumps(values))
        return read_architecture(tmp_path)

    return architecture

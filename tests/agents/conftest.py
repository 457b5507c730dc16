import pytest

from tests.agents.harness import make_chat_model


@pytest.fixture(scope="session")
def chat_model(moe_model, tmp_path_factory):
    return make_chat_model(moe_model, tmp_path_factory.mktemp("chat"))

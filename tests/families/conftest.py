from tests.learner.conftest import model as model
from tests.learner.conftest import one_thread as one_thread

"""For tests that fit in their own process, where no worker limits the libraries' threads."""

import pytest
import sklearn.linear_model  # noqa: F401 (only libraries that are loaded can be limited)
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module", autouse=True)
def limit_to_one_thread():
    with threadpool_limits(1):
        yield

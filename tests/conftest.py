import os

import pytest
from hypothesis import HealthCheck, settings

from infeed.runtime import resources

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")

settings.register_profile(
    "default", max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
# pytest --hypothesis-profile=long
settings.register_profile("long", settings.get_profile("default"), max_examples=2000, derandomize=False)
settings.load_profile("default")


@pytest.fixture(autouse=True)
def end_open_iterators():
    """Their threads would show in a later test's traces and counts."""
    yield
    resources._close_open_runs()


@pytest.fixture(autouse=True, scope="session")
def indexes_outside_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFEED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield

from importlib.util import find_spec

import pytest
from isolation import run_isolated


@pytest.mark.parametrize(
    ("store", "package"), [("gcs", "gcsfs"), ("azure", "adlfs"), ("hub", "huggingface_hub")]
)
def test_a_store_through_its_own_package(store, package, tmp_path):
    # It is not imported here, because this process can reach the network.
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    script = f"import store_scenarios; store_scenarios.{store}(); print('done')"
    assert run_isolated(script, env={"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}) == "done\n"

"""The Ray executor. Ray itself is only ever imported in a child process that has no network but loopback."""

import importlib.util
import tempfile

import pytest
from helpers import run_script
from isolation import run_isolated


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_on_a_cluster_of_two_nodes(tmp_path):
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        environment = {
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_raylet_start_wait_time_s": "300",
        }
        source = "import sys, ray_scenarios; ray_scenarios.main(sys.argv[1])"
        run_isolated(source, tmp_path, env=environment)


def test_without_ray_the_error_names_the_extra():
    source = """
        import sys
        sys.modules["ray"] = None
        import infeed
        try:
            list(infeed.Dataset.range(1).map(abs, executor="ray"))
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "infeed[ray]" in run_script(source)

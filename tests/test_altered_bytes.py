from helpers import run_script


def test_parsers_give_right_values_or_a_clear_error_within_bounds(tmp_path):
    run_script(
        "import altered_bytes, pathlib, sys; altered_bytes.main(pathlib.Path(sys.argv[1]), seed=0, count=3000)",
        tmp_path,
        env={"NUMBA_BOUNDSCHECK": "1"},
    )

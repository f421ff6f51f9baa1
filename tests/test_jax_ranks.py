"""Real processes joined by jax.distributed."""

import pytest
from ranks import launch
from sharded_data import CASES, ROWS, kept, write_files

FILES = [
    f"files {case} {policy}"
    for case in CASES
    for policy in ("AUTO", "DATA", "FILE")
    if (case, policy) != ("one", "FILE")
]


def check_totals(results, scenario, numbers):
    steps, *others = (each[scenario] for each in results)
    assert isinstance(steps, list) and others == [steps] * len(others), (scenario, steps)
    assert all(count == real for count, real, _ in steps)
    assert [sum(column) for column in zip(*steps, strict=True)][1:] == [len(numbers), sum(numbers)], scenario


@pytest.mark.parametrize("size", [1, 3, 4])
def test_every_row_once_in_global_arrays(size, tmp_path):
    check_totals(launch("jax", size, tmp_path, ["to_twenty"]), "to_twenty", range(21))


def test_two_processes(tmp_path):
    others = ["to_twenty", "across_the_model_axis", "local_devices", "unknown_shapes", "gathered"]
    first, second = results = launch("jax", 2, write_files(tmp_path), FILES + others)
    check_totals(results, "to_twenty", range(21))
    for scenario in FILES:
        check_totals(results, scenario, [number for number in range(ROWS) if kept(scenario.split()[1], number)])
    assert len(first["across_the_model_axis"]) == 3
    assert first["across_the_model_axis"] == second["across_the_model_axis"]
    assert sorted(first["local_devices"] + second["local_devices"]) == list(range(21))
    batches = [[[*rows], [*map(str, rows)]] for rows in (range(8), range(8, 13))]
    assert first["gathered"] == second["gathered"] == batches
    assert all("padded_shapes" in each["unknown_shapes"] for each in results)

import threading

import jax
import numpy as np
import pytest
import torch
from helpers import lists

import infeed
from infeed import Dataset, MultiDeviceIterator, OutOfRangeError

HOST = ["numpy"] * 3


def test_each_element_lands_on_its_device_and_text_stays_on_the_host():
    devices = ["numpy", "cpu", torch.device("meta"), jax.devices()[1]]
    dataset = Dataset.range(4).map(lambda n: {"x": np.full(2, n), "name": str(n)}).batch(1)
    on_numpy, on_torch, on_meta, on_jax = MultiDeviceIterator(dataset, devices).get_next()
    assert isinstance(on_numpy["x"], np.ndarray) and on_meta["x"].is_meta
    assert torch.equal(on_torch["x"], torch.ones(1, 2, dtype=torch.int64))
    assert on_jax["x"].devices() == {devices[3]} and on_jax["x"].tolist() == [[3, 3]]
    assert on_jax["name"].tolist() == ["3"]


@pytest.mark.parametrize("devices", [HOST, jax.devices()[:3]], ids=["numpy", "jax"])
def test_one_device_can_be_drained_while_the_others_are_ignored(devices):
    iterator = MultiDeviceIterator(Dataset.range(300), devices)
    assert [int(iterator.get_next(1)) for _ in range(100)] == list(range(1, 300, 3))
    with pytest.raises(OutOfRangeError):
        iterator.get_next()
    assert [int(iterator.get_next(2)) for _ in range(100)] == list(range(2, 300, 3))
    assert [int(each[0]) for each in iterator] == list(range(0, 300, 3))


def test_devices_go_by_name_or_index():
    iterator = MultiDeviceIterator(Dataset.range(4), ["numpy", "cpu"])
    assert [int(iterator.get_next(device)) for device in ("cpu", torch.device("cpu"), 0)] == [1, 3, 0]
    for unknown in ("meta", 2):
        with pytest.raises(ValueError, match="device"):
            iterator.get_next(unknown)
    with pytest.raises(ValueError, match="at least one"):
        MultiDeviceIterator(Dataset.range(4), [])


def test_an_error_loses_nothing_and_keeps_the_rounds_together():
    def build():
        return MultiDeviceIterator(Dataset.range(9).map(lambda n: int(n) // bool(n != 4)), HOST)

    iterator = build()
    assert iterator.get_next() == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        iterator.get_next()
    again = build()
    again.load_state_dict(iterator.state_dict())
    assert list(iterator) == list(again) == [[3, None, 5], [6, 7, 8]]


def test_threads_can_each_serve_a_device():
    iterator, found = MultiDeviceIterator(Dataset.range(3000).map(int, 2), HOST), {}

    def serve(device):
        found[device] = [iterator.get_next(device) for _ in range(1000)]

    threads = [threading.Thread(target=serve, args=[device]) for device in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert found == {device: list(range(device, 3000, 3)) for device in range(3)}


def test_initialize_starts_again_and_the_view_has_num_devices():
    dataset = Dataset.range(5)
    iterator = MultiDeviceIterator(dataset, HOST)
    iterator.get_next(1)
    iterator.initialize()
    assert list(iterator) == [[0, 1, 2], [3, 4, None]]
    assert iterator.get_next_as_optional() == [None] * 3
    assert (iterator.dataset.options().distribute.num_devices, dataset.options().distribute.num_devices) == (
        3,
        None,
    )


def test_a_shared_name_shares_the_position_until_its_container_is_reset():
    def named(container):
        return MultiDeviceIterator(Dataset.range(9), ["numpy"], shared_name="input", container=container)

    assert [named(container).get_next() for container in ("one", "one", "two")] == [[0], [1], [0]]
    infeed.reset_container("one")
    assert [named(container).get_next() for container in ("one", "two")] == [[0], [1]]
    with pytest.raises(ValueError, match="other devices"):
        MultiDeviceIterator(Dataset.range(9), HOST, shared_name="input", container="two")


def test_a_state_holds_each_devices_own_position():
    def build():
        return MultiDeviceIterator(Dataset.range(40).shuffle(7).batch(2), HOST)

    iterator, order = build(), np.random.default_rng(0).permutation(np.arange(20) % 3).tolist()
    states, batches = zip(
        *[(iterator.state_dict(), iterator.get_next(device)) for device in order], strict=True
    )
    for done, state in enumerate(states):
        again = build()
        again.load_state_dict(state)
        assert lists(map(again.get_next, order[done:])) == lists(batches[done:])
        assert list(again) == []


def test_jax_refuses_an_integer_that_it_would_truncate():
    iterator = MultiDeviceIterator(Dataset.from_tensor_slices({"id": [5, 2**40]}), jax.devices()[:1])
    assert iterator.get_next(0) == {"id": 5}
    with pytest.raises(ValueError, match=rf"\['id'\] holds {2**40}.*int32"):
        iterator.get_next(0)

"""The order of a CUDA device's calls, with the CPU standing in for the GPU. `test_cuda.py` needs a real one."""

import contextlib
import threading
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import infeed
from infeed import Dataset
from infeed.devices import pausing, torch_devices
from infeed.devices.torch_devices import CudaDevice


@pytest.fixture
def device():
    cuda, copies = mock.Mock(), []
    cuda.device = cuda.stream = lambda _: contextlib.nullcontext()
    cuda.Stream().record_event = lambda: mock.Mock(**{"query.return_value": False})
    real_empty = torch.empty

    def empty(*shape, pin_memory=False, **options):
        if pin_memory:
            cuda.pin(*shape)
        return real_empty(*shape, **options)

    with (
        mock.patch.object(torch, "cuda", cuda),
        mock.patch.object(torch, "empty", empty),
        mock.patch.object(torch.Tensor, "is_pinned", lambda _: True),
        mock.patch.object(
            torch.Tensor, "to", lambda tensor, *_, **__: copies.append(tensor.nbytes) or tensor.clone()
        ),
        mock.patch.object(torch.Tensor, "record_stream", cuda.record_stream),
    ):
        yield CudaDevice(torch.device("cuda:0")), cuda, copies


def test_a_large_field_goes_alone_and_the_small_ones_together(device):
    device, cuda, copies = device
    small = [
        np.arange(3, dtype="i1"),
        np.float64(2.5),
        np.ones((2, 0)),
        np.ones(2, ml_dtypes.bfloat16),
        np.eye(2, dtype=bool).T,
    ]
    sent = device.send({"large": np.ones(1 << 18, "u1"), "small": tuple(small), "text": "a"})
    assert copies == [1 << 18, 4 * 256]
    cuda.current_stream().wait_event.assert_not_called()
    element = sent.wait()
    assert cuda.current_stream().wait_event.called and cuda.record_stream.call_count == 6
    assert [leaf.tolist() for leaf in element["small"]] == [leaf.tolist() for leaf in small]
    assert (int(element["large"].sum()), element["text"]) == (1 << 18, "a")


def test_host_memory_is_held_until_its_copy_has_ended(device):
    device, cuda, _ = device
    host = np.ones(1 << 18, "u1")
    watch, sent = weakref.ref(host), device.send(host)
    del host
    sent.wait()
    device.send(np.ones(1))
    assert watch() is not None
    cuda.current_stream().wait_event.call_args.args[0].query.return_value = True
    device.send(np.ones(1))
    assert watch() is None


ROWS = Dataset.range(64).map(lambda n: np.full(20_000 + n % 2, n, np.int32))
BATCH_BYTES = 4 * 20_001 * 4


def deliveries(dataset):
    """Each way to a device, as an iterable of batches."""
    return {
        "distribute": lambda: (step.batch for step in infeed.distribute(dataset, "cuda")),
        "MultiDeviceIterator": lambda: (batch for (batch,) in infeed.MultiDeviceIterator(dataset, ["cuda"])),
    }


@pytest.mark.parametrize("way", ["distribute", "MultiDeviceIterator"])
@pytest.mark.parametrize(
    ("later", "most_pinned"),
    [
        pytest.param(lambda batches: batches, 16, id="last"),
        pytest.param(lambda batches: batches.prefetch(2).take(16).repeat(1), 16, id="handed on"),
        pytest.param(lambda batches: batches.shuffle(16, 0), 16, id="shuffled"),
        pytest.param(lambda batches: batches.map(lambda batch: batch[:, :2].copy()), 0, id="mapped"),
        pytest.param(lambda batches: batches.cache().map(lambda batch: batch[:, :2].copy()), 0, id="cached"),
    ],
)
def test_only_what_is_delivered_is_pinned(device, monkeypatch, request, way, later, most_pinned):
    device, _, _ = device
    monkeypatch.setattr(torch_devices, "torch_device", lambda _: device)
    allocate, pinned = device.allocate, []
    device.allocate = lambda nbytes: pinned.append(nbytes) or allocate(nbytes)
    batches = list(deliveries(later(ROWS.padded_batch(4)))[way]())
    assert sorted(n for batch in batches for n in batch[:, 0].tolist()) == list(range(64))
    if "shuffled" in request.node.name:
        # `distribute` stacks each replica's batch anew, and may find that its rows lie together already.
        assert sum(pinned) <= (most_pinned if way == "distribute" else 0) * BATCH_BYTES
    else:
        assert sum(pinned) == most_pinned * BATCH_BYTES


@pytest.mark.parametrize("way", ["distribute", "MultiDeviceIterator"])
def test_every_background_call_into_cuda_waits_for_a_pause(device, monkeypatch, way):
    def call(*_):
        if threading.current_thread() is not threading.main_thread():
            guarded.append(pausing.CUDA_CALLS._is_owned())
        return mock.DEFAULT

    (device, cuda, _), guarded = device, []
    monkeypatch.setattr(torch_devices, "torch_device", lambda _: device)
    event = mock.Mock(**{"query.side_effect": call})
    cuda.Stream().record_event = mock.Mock(side_effect=call, return_value=event)
    cuda.pin.side_effect = cuda.Stream().synchronize.side_effect = call
    batches = iter(deliveries(ROWS.padded_batch(4))[way]())
    next(batches)
    with infeed.pause_cuda():
        assert pausing.CUDA_CALLS._is_owned()
    assert len(list(batches)) == 15
    assert len(guarded) > 16 and all(guarded)


@pytest.mark.parametrize("way", ["distribute", "MultiDeviceIterator"])
def test_reading_within_a_pause_is_an_error_and_no_hang(device, monkeypatch, way):
    monkeypatch.setattr(torch_devices, "torch_device", lambda _: device[0])
    with infeed.pause_cuda(), pytest.raises(RuntimeError, match="within pause_cuda"):
        list(deliveries(ROWS.padded_batch(4))[way]())

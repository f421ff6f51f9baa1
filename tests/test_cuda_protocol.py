"""The order of a CUDA device's calls, with the CPU standing in for the GPU. `test_cuda.py` needs a real one."""

import contextlib
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

from infeed.devices.torch_devices import CudaDevice


@pytest.fixture
def device():
    cuda, copies = mock.Mock(), []
    cuda.device = cuda.stream = lambda _: contextlib.nullcontext()
    cuda.Stream().record_event = lambda: mock.Mock(**{"query.return_value": False})
    with (
        mock.patch.object(torch, "cuda", cuda),
        mock.patch.object(CudaDevice, "_pinned", lambda _, nbytes: torch.empty(nbytes, dtype=torch.uint8)),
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

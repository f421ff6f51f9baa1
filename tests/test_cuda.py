import importlib.util

import numpy as np
import pytest
import torch
from helpers import run_script
from pictures import encoded, photo

import infeed
from infeed import Dataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("width", [16, 1 << 16])
def test_no_batch_is_overwritten_before_the_gpu_has_read_it(on_side_stream, width):
    """Batch i is filled with i. The consumer queues a long kernel first, and drops the batch at once."""
    rows = np.broadcast_to(np.arange(1000, dtype=np.int32).repeat(4)[:, None], (4000, width))
    loader = infeed.distribute(Dataset.from_tensor_slices(np.ascontiguousarray(rows)).batch(4), "cuda")
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else torch.cuda.default_stream()):
        for step in loader:
            torch.cuda._sleep(2_000_000)
            sums.append(step.batch.sum())
            del step
    torch.cuda.synchronize()
    assert [int(total) for total in sums] == [4 * width * index for index in range(1000)]


def test_small_fields_arrive_as_tensors_of_their_own_and_text_stays():
    fields = {f"f{index}": np.arange(8, dtype=dtype) for index, dtype in enumerate(["i1", "f2", "i8", "f8"])}
    (step,) = infeed.distribute(
        Dataset.from_tensor_slices(fields | {"text": list("abcdefgh")}).batch(8), "cuda"
    )
    assert step.batch.pop("text").tolist() == list("abcdefgh")
    assert all(field.is_cuda and field.tolist() == list(range(8)) for field in step.batch.values())
    assert len({field.untyped_storage().data_ptr() for field in [*step.batch.values(), step.mask]}) == 5


def test_multi_device_iterator():
    rounds = infeed.MultiDeviceIterator(Dataset.range(100).batch(5), ["cuda:0", "cpu"], 2, 2)
    assert [(a.is_cuda, b.is_cuda, int(a[0]), int(b[0])) for a, b in rounds] == [
        (True, False, n, n + 5) for n in range(0, 100, 10)
    ]


@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="JAX has no CUDA plugin")
def test_batches_arrive_on_a_gpu_of_jax():
    script = """
        import jax, numpy as np, infeed

        device, rows = jax.devices()[0], np.arange(200, dtype=np.int32).repeat(1 << 16).reshape(200, -1)
        loader = infeed.distribute(infeed.Dataset.from_tensor_slices(rows).batch(4), device)
        batches = [step.batch for step in loader]
        assert all(batch.devices() == {device} for batch in batches)
        print(device.platform, np.array_equal(np.concatenate(batches), rows))
    """
    variables = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert run_script(script, env=variables).split() == ["gpu", "True"]


def test_graphs_are_captured_while_batches_are_on_their_way():
    rows = Dataset.range(4000).map(lambda n: np.full(1000 + 97 * (n // 4), n // 4, np.float32))
    static = torch.zeros(1, device="cuda")
    for number, step in enumerate(infeed.distribute(rows.batch(4), "cuda")):
        if number % 20 == 0:
            graph = torch.cuda.CUDAGraph()
            with infeed.pause_cuda(), torch.cuda.graph(graph):
                doubled = static * 2
        static.copy_(step.batch[0, :1])
        graph.replay()
        assert int(doubled) == 2 * number


def test_batches_that_a_map_shrinks_are_not_pinned():
    batches = Dataset.range(64).map(lambda n: np.full((1 << 18) + n % 2, n)).padded_batch(16)
    torch.cuda.init()
    before = torch.cuda.host_memory_stats().get("allocated_bytes.allocated", 0)
    assert len(list(infeed.distribute(batches.map(lambda batch: batch[:, 0].copy()), "cuda"))) == 4
    assert torch.cuda.host_memory_stats().get("allocated_bytes.allocated", 0) - before < 1 << 20


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_nvjpeg_shrinks_by_any_ratio(interpolation):
    pytest.importorskip("torchcodec", reason="nvJPEG needs the nvjpeg extra")
    files = Dataset.from_tensor_slices([encoded(photo().resize((side, side))) for side in (1440, 2880, 4000)])
    options = {"size": 32, "interpolation": interpolation}
    (expected,), (batch,) = (files.decode_image(decoder=name, **options).batch(3) for name in ("cpu", "nvjpeg"))
    assert np.abs(infeed.image.on_device(batch, "cuda").cpu().numpy() - expected.astype(int)).mean() < 2

"""tf.data's pipeline model for PyTorch, JAX and NumPy, without TensorFlow."""

from infeed.block.spec import TensorSpec
from infeed.dataset.dataset import Dataset
from infeed.dataset.files import TextLineDataset, TFRecordDataset
from infeed.distributed.loader import Loader, distribute, distribute_from_function
from infeed.distributed.multi_device import MultiDeviceIterator, reset_container
from infeed.distributed.step import Step
from infeed.errors import DataLossError, OutOfRangeError, WorkerError
from infeed.formats.features import FixedLenFeature, VarLenFeature, encode_example
from infeed.formats.tfrecord import TFRecordWriter
from infeed.options import AUTOTUNE, AutoShardPolicy, DistributeOptions, Options
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY

__version__ = "0.1.0"

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "AutoShardPolicy",
    "DataLossError",
    "Dataset",
    "DistributeOptions",
    "FixedLenFeature",
    "Loader",
    "MultiDeviceIterator",
    "Options",
    "OutOfRangeError",
    "Step",
    "TFRecordDataset",
    "TFRecordWriter",
    "TensorSpec",
    "TextLineDataset",
    "VarLenFeature",
    "WorkerError",
    "distribute",
    "distribute_from_function",
    "encode_example",
    "reset_container",
]

"""tf.data's pipeline model for PyTorch, JAX and NumPy, without TensorFlow."""

from infeed import experimental, image
from infeed import integrations as integrations
from infeed.block.spec import DatasetSpec, TensorSpec
from infeed.dataset.archives import ArrayRecordDataset, TarDataset, TfdsDataset
from infeed.dataset.dataset import Dataset
from infeed.dataset.files import FixedLengthRecordDataset, TextLineDataset, TFRecordDataset
from infeed.dataset.image_folder import ImageFolderDataset
from infeed.dataset.tables import CsvDataset, JsonlDataset, ParquetDataset
from infeed.devices.pausing import pause_cuda
from infeed.distributed.loader import Loader, distribute, distribute_from_function
from infeed.distributed.multi_device import MultiDeviceIterator, reset_container
from infeed.distributed.step import Step
from infeed.errors import DataLossError, OutOfRangeError, WorkerError
from infeed.formats.example.encoder import encode_example
from infeed.formats.example.features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from infeed.formats.tfrecord.reader import TFRecordWriter
from infeed.image import CenterCrop, RandomCrop, RandomResizedCrop
from infeed.ops.pack.offsets import cu_seqlens
from infeed.options import AUTOTUNE, AutoShardPolicy, DistributeOptions, Options
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY
from infeed.runtime.metrics.trace import trace

__version__ = "0.1.0"

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "ArrayRecordDataset",
    "AutoShardPolicy",
    "CenterCrop",
    "CsvDataset",
    "DataLossError",
    "Dataset",
    "DatasetSpec",
    "DistributeOptions",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "FixedLengthRecordDataset",
    "ImageFolderDataset",
    "JsonlDataset",
    "Loader",
    "MultiDeviceIterator",
    "Options",
    "OutOfRangeError",
    "ParquetDataset",
    "RandomCrop",
    "RandomResizedCrop",
    "Step",
    "TFRecordDataset",
    "TFRecordWriter",
    "TarDataset",
    "TensorSpec",
    "TextLineDataset",
    "TfdsDataset",
    "VarLenFeature",
    "WorkerError",
    "cu_seqlens",
    "distribute",
    "distribute_from_function",
    "encode_example",
    "experimental",
    "image",
    "pause_cuda",
    "reset_container",
    "trace",
]

"""Record what TensorFlow gives for `generated.py` and `everyday.py`. It needs TensorFlow installed."""

import contextlib
import json
import random
import tempfile
from functools import partial
from pathlib import Path

import everyday
import generated
import tensorflow as tf
from outcome import outcome, plain


def main():
    recorded = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, arguments in generated.drawn(random.Random(0)):
            found = outcome(partial(getattr(generated, name), tf.data, *arguments), tf.errors.OpError)
            recorded.append({"pipeline": name, "arguments": arguments, **found})
        recorded += [{"program": each.__name__, "result": plain(each(tf.data))} for each in everyday.PROGRAMS]
    lines = [json.dumps(each, separators=(",", ":")) for each in [{"tensorflow": tf.__version__}, *recorded]]
    Path(__file__).with_name("expected.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

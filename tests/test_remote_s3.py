from isolation import run_isolated

SCRIPT = """
import gzip, logging, random, threading, traceback

import boto3, fsspec, pytest
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

import infeed
from infeed.block.row_errors import RowError
from infeed.io.opening import open_raw
from infeed.io.paths import find_files, size_of
from infeed.io.remote import failures

failures.PAUSES = (0.001,) * 3
logging.getLogger("werkzeug").setLevel(logging.ERROR)
moto, faults, requests = create_backend_app("s3"), [], []


def faulty(environ, start_response):
    requests.append(environ.get("HTTP_RANGE"))
    fault = faults.pop(0) if faults else None
    if isinstance(fault, int):
        start_response(f"{fault} Fault", [("Content-Length", "0"), *[("Retry-After", "7")] * (fault == 429)])
        return []
    body = b"".join(moto(environ, start_response))
    return [body[:1000] if fault == "cut" else body]


server = make_server("127.0.0.1", 0, faulty, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
endpoint = f"http://127.0.0.1:{server.port}"
fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
client = boto3.client("s3", endpoint_url=endpoint)
client.create_bucket(Bucket="data")


def put(key, data, **headers):
    client.put_object(Bucket="data", Key=key, Body=data, **headers)
    return f"s3://data/{key}"


def read(file):
    with open_raw(file) as opened:
        return opened.read()


# Globs, with one request for each small file after the listing.
for shard in range(4):
    with infeed.TFRecordWriter(f"s3://data/train/part-{shard}.tfrecord.gz") as writer:
        for row in range(50):
            writer.write(b"%d" % (50 * shard + row))
names = infeed.Dataset.list_files("s3://data/train/part-?.tfrecord.gz")
requests.clear()
assert all(size_of(name) > 0 for name in names)
assert sorted(map(int, names.interleave(infeed.TFRecordDataset, num_parallel_calls=4))) == list(range(200))
assert len(requests) == 4, requests

# A listing is never stale.
put("train/part-4.tfrecord.gz", gzip.compress(b""))
assert len(find_files("s3://data/train/*")) == 5

# Ranges, faults and outages.
data = random.Random(0).randbytes(6 << 20)
(large,), (small,) = find_files(put("large", data)), find_files(put("small", data[:5000]))
requests.clear()
assert read(large) == data and len(requests) > 1
requests.clear()
faults += ["cut", 500, 503]
assert read(small) == data[:5000]
assert requests == ["bytes=0-4999", *["bytes=1000-4999"] * 3], requests
faults += [500] * 4
with pytest.raises(ConnectionError, match="gave up") as caught:
    read(small)
assert RowError(caught.value).transient

# What fails at once.
for change, kind, words in [
    (lambda: faults.append(403), PermissionError, "s3://data/small"),
    (lambda: put("small", data[1:5001]), OSError, "has changed"),
    (lambda: put("small", data[:10]), OSError, "had 5000 bytes, and now has 10"),
    (lambda: put("small", b""), OSError, "has changed"),
    (lambda: client.delete_object(Bucket="data", Key="small"), FileNotFoundError, "s3://data/small"),
]:
    change()
    requests.clear()
    with pytest.raises(kind, match=words):
        read(small)
    assert len(requests) == 1, requests
for absent in ("s3://data/absent", "s3://absent/a", "s3://data/absent-*"):
    with pytest.raises(FileNotFoundError):
        find_files(absent)

# Objects with a Content-Encoding, which only their answers tell.
lines = [data[start : start + 500].hex() for start in range(0, 2 << 20, 500)]
put("packed/large.txt", gzip.compress("\\n".join(lines).encode(), 1), ContentEncoding="gzip")
put("packed/small.txt", gzip.compress(b"small"), ContentEncoding="gzip")
assert list(infeed.TextLineDataset("s3://data/packed/*")) == [*lines, "small"]

# A pause that the server asks for.
async def sleep(seconds):
    pauses.append(round(seconds))

dataset, pauses, failures.sleep = infeed.TextLineDataset("s3://data/packed/small.txt"), [], sleep
faults.append(429)
assert list(dataset) == ["small"] and pauses == [7], pauses

# Options in place of the configuration.
options = fsspec.config.conf.pop("s3")
with infeed.TFRecordWriter("s3://data/own.tfrecord", storage_options=options) as writer:
    writer.write(b"own")
assert list(infeed.TFRecordDataset("s3://data/own*", storage_options=options)) == [b"own"]

# A presigned URL.
put("a b.txt.gz", gzip.compress(b"signed"))
url = client.generate_presigned_url("get_object", {"Bucket": "data", "Key": "a b.txt.gz"})
dataset = infeed.TextLineDataset(url)
assert list(dataset) == ["signed"]
faults.append(403)
with pytest.raises(PermissionError) as caught:
    list(dataset)
assert "hush" in url and "hush" not in "".join(traceback.format_exception(caught.value))
print("done")
"""


def test_an_s3_server():
    account = {"AWS_ACCESS_KEY_ID": "hush", "AWS_SECRET_ACCESS_KEY": "hush", "AWS_DEFAULT_REGION": "us-east-1"}
    assert run_isolated(SCRIPT, env=account | {"AWS_EC2_METADATA_DISABLED": "true"}) == "done\n"

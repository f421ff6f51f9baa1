import hashlib
from pathlib import Path

from helpers import run_script

import infeed


def test_parsers_give_right_values_or_a_clear_error_within_bounds(tmp_path, request):
    # Numba's cache notices neither this setting, nor a change to a kernel that another file's kernel calls.
    package = Path(infeed.__file__).parent
    sources = sorted([*package.rglob("*kernels.py"), *package.rglob("wire.py"), *package.rglob("jit.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    cache = request.config.cache.mkdir("checked-kernels") if hasattr(request.config, "cache") else tmp_path
    run_script(
        "import altered_bytes, pathlib, sys; altered_bytes.main(pathlib.Path(sys.argv[1]), seed=0, count=3000)",
        tmp_path,
        env={"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(cache / digest)},
    )

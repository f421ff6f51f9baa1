"""Running scenarios on several real ranks, on loopback. `python -m ranks` is one rank."""

import json
import os
import pkgutil
import socket
import subprocess
import sys
from pathlib import Path

from helpers import SCRIPT_SECONDS, run_script
from isolation import can_isolate, run_isolated


def launch(engine, size, folder, scenarios):
    """For each rank, what each scenario returned or raised. A rank that died has only its earlier results."""
    # JAX's collectives choose their own address. torch only asks the name server about loopback's.
    run = run_isolated if engine == "jax" or can_isolate() else run_script
    source = "import json, sys, ranks; print(json.dumps(ranks.run_all(*json.loads(sys.argv[1]))))"
    return json.loads(run(source, json.dumps([engine, size, str(folder), scenarios])))


def run_all(engine, size, folder, scenarios):
    listener = socket.create_server(("127.0.0.1", 0))
    port, descriptor = listener.getsockname()[1], listener.fileno()
    if engine == "jax":
        listener.close()
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    children = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "ranks",
                json.dumps([engine, rank, size, port, descriptor, folder, scenarios]),
            ],
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            pass_fds=[descriptor] if engine == "torch" and rank == 0 else [],
        )
        for rank in range(size)
    ]
    listener.close()
    try:
        outputs = [child.communicate(timeout=SCRIPT_SECONDS)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    return [
        dict(json.loads(line[1:]) for line in text.splitlines() if line.startswith("=")) for text in outputs
    ]


def join_torch(rank, size, port, descriptor):
    import torch.distributed as dist

    store = dist.TCPStore(
        "127.0.0.1", port, size, rank == 0, master_listen_fd=descriptor if rank == 0 else None
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def join_jax(rank, size, port, _descriptor):
    import jax

    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def main(engine, rank, size, port, descriptor, folder, scenarios):
    {"torch": join_torch, "jax": join_jax}[engine](rank, size, port, descriptor)
    for scenario in scenarios:
        name, *arguments = scenario.split()
        function = pkgutil.resolve_name(name if ":" in name else f"{engine}_scenarios:{name}")
        try:
            result = function(Path(folder), *arguments)
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        print("=" + json.dumps([scenario, result]), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

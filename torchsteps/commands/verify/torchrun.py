"""``python -m torch.distributed.run`` for one start of the script, kept on loopback."""

import json
import os
import pickle
import runpy
import socket
import sys
from pathlib import Path

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ...support import run_mode
from .trace import Order

_LOOPBACK = "127.0.0.1"


def _keep_to_loopback() -> None:
    for name in list(os.environ):
        if name.startswith("PET_"):  # torchrun takes options from these, with which a cluster names other machines.
            del os.environ[name]
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    socket.getfqdn = lambda name="": "localhost"  # For its log, torchrun would ask a name server, which may take long.


def _open_store() -> TCPStore:
    """torchrun would listen on all addresses. Given this port, it uses this store in place of its own."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def main() -> None:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError  # It loads the C library.

    order: Order = pickle.loads(Path(os.environ[run_mode.VERIFY_VARIABLE]).read_bytes())
    _keep_to_loopback()
    store = _open_store()
    sys.argv[1:] = [
        f"--nproc-per-node={order.ranks}",
        f"--master-addr={_LOOPBACK}",
        f"--master-port={store.port}",
        f"--log-dir={order.start_folder / 'torchrun'}",
        "--module",
        f"{__package__}.child",
        "--launched",
    ]
    try:
        runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
    except ChildFailedError as error:
        # Those that it has ended come after those that have failed by themselves.
        statuses = [(rank, failure.exitcode) for rank, failure in error.failures.items()]
        order.statuses_file.write_text(json.dumps(statuses))
        sys.exit(1)


if __name__ == "__main__":
    main()

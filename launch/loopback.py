"""torchrun for one machine, with every socket on loopback. Takes torchrun's arguments.

`torchrun --standalone` opens its store on all interfaces, whatever address it is given. A store
that is already listening in this process is shared instead, so this script opens one first.
"""

import os
import socket
import sys

from torch.distributed import TCPStore

_HOST = "127.0.0.1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ENV = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}


def open_store() -> TCPStore:
    listener = socket.create_server((_HOST, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        _HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def main(args: list[str]) -> None:
    from torch.distributed import run

    os.environ.update(LOOPBACK_ENV)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    store = open_store()
    run.main([f"--master-addr={_HOST}", f"--master-port={store.port}", *args])


if __name__ == "__main__":
    main(sys.argv[1:])

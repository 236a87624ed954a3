"""What the Linux kernel has counted on this process's sockets."""

import contextlib
import os
import socket
import struct

BYTES_RECEIVED_OFFSET = 128  # in Linux's struct tcp_info


def bytes_received():
    """Over all of this process's TCP sockets, so that other jobs on loopback do not count."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not a TCP socket
            connection = socket.socket(fileno=int(name))
            try:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            finally:
                connection.detach()
            total += struct.unpack_from("Q", info, BYTES_RECEIVED_OFFSET)[0]
    return total

"""Rank 1 of a job, with the wire protocol written afresh on pyverbs: SOCKET DEVICE PORT GID_INDEX.

It gets the key of rank 0's region, offers one of its own, and writes back in reverse what it is
sent.
"""

import contextlib
import socket
import struct
import sys

from pyverbs.wr import SGE, RecvWR
from pyverbs_probe import Endpoint

CONTROL, SETUP = 1, 2
FRAME = struct.Struct("<II16x")
REGION_KEY = struct.Struct("<QQQQI12x")  # id, size, arena offset, address, rkey
# Version, rails, queue pairs, first packet, ring address and key; a port; a queue pair's number.
HELLO = struct.Struct("<BBHIQI12x" + "16sIHBBI84x" + "I124x")
RING, MAILBOX, SIZE = 1 << 16, 1 << 17, 1 << 18  # offsets in the memory, and its size
BYTES = 20_000


def send(kind, message):
    connection.sendall(FRAME.pack(kind, len(message)) + message)


def receive(kind):
    received_kind, length = FRAME.unpack(connection.recv(FRAME.size, socket.MSG_WAITALL))
    assert received_kind == kind
    return connection.recv(length, socket.MSG_WAITALL)


connection = socket.socket(fileno=int(sys.argv[1]))
me = Endpoint(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), SIZE)
port, memory = me.port_attributes, me.memory

_, _, _, their_address, their_key = REGION_KEY.unpack(receive(CONTROL))
send(CONTROL, REGION_KEY.pack(1, BYTES, 0, memory.buf + MAILBOX, memory.rkey))

hello = HELLO.unpack(receive(SETUP)[1:])
_, _, _, first_packet, ring, ring_key, gid, limit, lid, mtu, is_roce, is_global, number = hello
me.connect(gid.hex(":", 2), lid, number, first_packet)
me.queue_pair.post_recv(RecvWR(num_sge=1, sg=[SGE(memory.buf, 1, memory.lkey)]))
own_port = bytes.fromhex(me.gid.replace(":", "")), limit, port.lid, mtu, is_roce, is_global
own_ring = memory.buf + RING, memory.rkey
send(SETUP, b"H" + HELLO.pack(1, 1, 1, 0, *own_ring, *own_port, me.queue_pair.qp_num))
send(SETUP, b"R")
assert receive(SETUP) == b"R"

slot_bytes = socket.ntohl(me.await_completion().imm_data) & 0xFFF
assert memory.read(slot_bytes, RING) == b"\0\0\0\0\x09from rdma"
me.write(memory.read(BYTES, MAILBOX)[::-1], their_address, their_key)
slot = b"\0\0\0\0\x0cfrom pyverbs"
me.write(slot, ring, ring_key, socket.htonl(len(slot) | 1 << 12 | 1 << 24))

assert receive(CONTROL) == b"now break the rules"
overlong = b"\0\0\0\0\x70short"
with contextlib.suppress(SystemExit):  # rank 0 may hang up before it has acknowledged
    me.write(overlong, ring + 256, ring_key, socket.htonl(len(overlong) | 1 << 24))

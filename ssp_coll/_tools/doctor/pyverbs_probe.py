"""An RDMA write from a port to itself, made with pyverbs alone: DEVICE PORT GID_INDEX PKEY_INDEX.

It imports nothing of this project, so the system's interpreter can run it.
"""

from __future__ import annotations

import sys
import time
from typing import Any

from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

# Numbers of the verbs ABI. The module that names them differs between releases of pyverbs.
RELIABLE = 2
LOCAL_AND_REMOTE_WRITE = 1 | 2
RDMA_WRITE, RDMA_WRITE_WITH_IMMEDIATE = 0, 1

PATIENCE_SECONDS = 20


class Endpoint:
    """A queue pair and its registered memory."""

    def __init__(self, device: str, port: int, gid_index: int, size: int) -> None:
        self.context = Context(name=device)
        self.port, self.gid_index = port, gid_index
        self.port_attributes = self.context.query_port(port)
        self.gid: str = self.context.query_gid(port, gid_index).gid
        self.domain = PD(self.context)
        self.memory = MR(self.domain, size, LOCAL_AND_REMOTE_WRITE)
        self.completions = CQ(self.context, 64)
        queues = {"scq": self.completions, "rcq": self.completions, "cap": QPCap(16, 16)}
        self.queue_pair = QP(self.domain, QPInitAttr(qp_type=RELIABLE, sq_sig_all=1, **queues))

    def connect(
        self, gid: str, lid: int, number: int, first_packet: int = 0, pkey_index: int = 0
    ) -> None:
        route = GlobalRoute(dgid=GID(gid), sgid_index=self.gid_index)
        wanted = QPAttr(port_num=self.port, path_mtu=self.port_attributes.active_mtu)
        wanted.ah_attr = AHAttr(dlid=lid, is_global=1, port_num=self.port, gr=route)
        wanted.pkey_index = pkey_index
        wanted.qp_access_flags = LOCAL_AND_REMOTE_WRITE
        wanted.dest_qp_num, wanted.rq_psn = number, first_packet
        wanted.timeout, wanted.retry_cnt, wanted.rnr_retry = 16, 6, 6
        self.queue_pair.to_rts(wanted)

    def write(self, data: bytes, address: int, key: int, immediate: int | None = None) -> None:
        """Sends `data` from the start of the memory. `immediate` is in network order."""
        self.memory.write(data, len(data))
        source = SGE(self.memory.buf, len(data), self.memory.lkey)
        opcode = RDMA_WRITE if immediate is None else RDMA_WRITE_WITH_IMMEDIATE
        request = SendWR(opcode=opcode, num_sge=1, sg=[source])
        request.imm_data = immediate or 0
        request.set_wr_rdma(key, address)
        self.queue_pair.post_send(request)
        self.await_completion()

    def await_completion(self) -> Any:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for completion in self.completions.poll(1)[1]:
                if completion.status:
                    sys.exit(f"the write completed with ibv_wc_status {completion.status}")
                return completion
            time.sleep(0.001)
        sys.exit(f"no completion in {PATIENCE_SECONDS} s")


def main(device: str, port: str, gid_index: str, pkey_index: str) -> None:
    message = bytes(range(256)) * 64
    ends = [Endpoint(device, int(port), int(gid_index), len(message)) for _ in range(2)]
    for end, other in zip(ends, reversed(ends)):  # noqa: B905 (the system's Python may be older)
        end.connect(
            other.gid,
            other.port_attributes.lid,
            other.queue_pair.qp_num,
            pkey_index=int(pkey_index),
        )
    writer, reader = ends
    writer.write(message, reader.memory.buf, reader.memory.rkey)
    if reader.memory.read(len(message), 0) != message:
        sys.exit("the bytes that arrived are wrong")


if __name__ == "__main__":
    main(*sys.argv[1:])

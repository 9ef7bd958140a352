"""Prints an owner's blocks, asking for them if need be: allocate.py SERVER POOL OWNER."""

import sys

import grpc
from cidrd.v1 import ipam_pb2, ipam_pb2_grpc


def allocate(server: str, pool: str, owner: str) -> list[str]:
    with grpc.insecure_channel(server) as channel:
        ipam = ipam_pb2_grpc.IpamServiceStub(channel)
        request = ipam_pb2.AllocateRequest(owner=owner, pool=pool)
        # Allocate is idempotent by owner, so after a failure it is safe to run this again.
        reply = ipam.Allocate(request, timeout=10, wait_for_ready=True)
    return [block.cidr for block in reply.allocation.blocks]


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        print(*allocate(*sys.argv[1:]))
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")

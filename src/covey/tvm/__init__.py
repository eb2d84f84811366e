"""For users of TVM's RPC. covey speaks its protocols, and does not depend on TVM."""

from covey.tvm.ios import ios_server

__all__ = ["ios_server"]

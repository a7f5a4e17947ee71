"""Imported before Ray's workers fork. Each Serve replica opens a gRPC port on every interface, and has no setting."""

from ray.serve._private import replica

_add_port = replica.add_port_to_grpc_server
replica.add_port_to_grpc_server = lambda server, address: _add_port(server, address.replace("[::]", "127.0.0.1"))

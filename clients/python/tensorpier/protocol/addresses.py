"""Hosts and ports as URLs and gRPC targets write them."""


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

"""Where a rank tells gloo and NCCL to listen. Nothing here opens a socket."""

from types import SimpleNamespace

import pytest

from llama_export import Error
from llama_export.backends.ranks import rank

INTERFACES = {"lo": "127.0.0.1", "eth0": "192.0.2.1"}
CHOSEN = {"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": "ib0"}


@pytest.fixture
def settings(monkeypatch):
    """What the variables `given` become in a rank at `address`."""
    held = {name: [SimpleNamespace(address=address)] for name, address in INTERFACES.items()}
    monkeypatch.setattr(rank.psutil, "net_if_addrs", lambda: held)

    def at(address, **given):
        monkeypatch.setattr(rank, "os", SimpleNamespace(environ=given))
        rank._listen_at(address)
        return given

    return at


def test_no_variable_opens_a_lone_machine_to_the_network(settings):
    given = {**CHOSEN, "NCCL_COMM_ID": "192.0.2.1:5000", "NCCL_RAS_ADDR": "0.0.0.0:28028"}
    assert settings("127.0.0.1", **given) == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}


def test_a_cluster_uses_rays_interface_unless_told_another(settings):
    assert settings("192.0.2.1") == {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "=eth0"}
    assert settings("192.0.2.1", **CHOSEN) == CHOSEN
    with pytest.raises(Error, match="No network interface"):
        settings("192.0.2.9")

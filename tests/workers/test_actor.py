from types import SimpleNamespace

import pytest

from tp_workers.actor import network_settings

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ens5": "192.0.2.7"}


@pytest.mark.parametrize(
    ("address", "gloo", "nccl"),
    [("192.0.2.7", "ens5", "=ens5"), ("127.0.0.2", "lo", "lo"), ("192.0.2.8", None, None), ("gpu-7", None, None)],
)
def test_collectives_use_the_interface_that_has_rays_address(monkeypatch, address, gloo, nccl):
    found = {name: [SimpleNamespace(address=value)] for name, value in INTERFACES.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: found)
    settings = network_settings(address)
    assert (settings.get("GLOO_SOCKET_IFNAME"), settings.get("NCCL_SOCKET_IFNAME")) == (gloo, nccl)
    assert ("NCCL_IB_DISABLE" in settings) == (gloo == "lo")

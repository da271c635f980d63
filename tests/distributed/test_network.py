"""The one address on which a store listens."""

import pytest

from phalanx.distributed import network

KNOWN = {
    "node1": ["127.0.1.1"],
    "node1.example.org": ["127.0.1.1"],
    "node1-ib": ["fd00::1", "127.0.1.1", "10.1.0.1"],
    "localhost": ["::1", "127.0.0.1"],
    "127.0.0.1": ["127.0.0.1"],
    "gateway": ["203.0.113.9"],
}


@pytest.mark.parametrize(
    ("name", "outward", "address"),
    [
        ("node1-ib", "10.0.0.1", "10.1.0.1"),
        ("localhost", "10.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "10.0.0.1", "127.0.0.1"),
        ("node1", "10.0.0.1", "10.0.0.1"),
        ("node1.example.org", "10.0.0.1", "10.0.0.1"),
        ("node1", "127.0.0.1", "127.0.1.1"),
        ("gateway", "10.0.0.1", "10.0.0.1"),
        ("not-yet-in-dns", "10.0.0.1", "10.0.0.1"),
    ],
)
def test_a_name_leads_to_one_address_of_this_node(name, outward, address, monkeypatch):
    monkeypatch.setattr(network.socket, "gethostname", lambda: "node1")
    monkeypatch.setattr(network, "resolve", lambda name: KNOWN.get(name, []))
    monkeypatch.setattr(network, "is_ours", lambda address: address != "203.0.113.9")
    monkeypatch.setattr(network, "_outward_address", lambda: outward)
    assert network.address_to_serve(name) == address


def test_a_listener_for_localhost_is_on_loopback():
    with network.listen("localhost", 0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"

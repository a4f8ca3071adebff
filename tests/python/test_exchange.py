"""The exchange between ranks, on the kind of store that torchrun makes."""

import random

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist

from dovetail.torch._base._exchange import Exchange


def test_a_value_may_be_larger_than_the_store_takes_at_once(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.TCPStore("127.0.0.1", 0, 1, is_master=True)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        value = random.Random(0).randbytes(9 * 2**20)
        assert Exchange(dist.group.WORLD, 10, "test").combine("plan", value, dict) == {0: value}
    finally:
        dist.destroy_process_group()

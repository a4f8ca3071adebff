"""Two hosts, made as network namespaces that have nothing but a veth pair between them."""

import ctypes
import functools
import os
import shutil
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from run_support import BINARY, ROOT, needs_host_backend
from train_ranks import HANG_S, Ranks
from train_support import Twins, checkpointed, mlp

ADDRESSES, LINK, PORT = ("192.0.2.1", "192.0.2.2"), "veth0", 29500


class Host:
    """Its namespaces last as long as a process that waits in them for the end of its input."""

    def __init__(self, stack, *command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], text=True, **pipes)
        if not stack.enter_context(holder).stdout.readline():
            raise PermissionError(holder.stderr.read().strip())
        self.pid = holder.pid
        is_own_user = Path(f"/proc/{self.pid}/ns/user").samefile("/proc/self/ns/user")
        self.namespaces = ["net"] if is_own_user else ["user", "net"]
        self.prefix = ["nsenter", f"--target={self.pid}", "--preserve-credentials"]
        self.prefix += [f"--{kind}" for kind in self.namespaces]

    def configure(self, *commands):
        command = [*self.prefix, "ip", "-batch", "-"]
        done = subprocess.run(command, input="\n".join(commands), capture_output=True, text=True)
        if done.returncode:
            raise PermissionError(done.stderr.strip())


def make_hosts(stack, *flags):
    first = Host(stack, "unshare", *flags, "--net")
    second = Host(stack, *first.prefix, "unshare", "--net")
    first.configure(f"link add {LINK} type veth peer name {LINK} netns {second.pid}")
    for host, address in zip((first, second), ADDRESSES, strict=True):
        links_up = [f"link set {name} up" for name in (LINK, "lo")]
        host.configure(f"address add {address}/24 dev {LINK}", *links_up)
    return first, second


@pytest.fixture(scope="module")
def hosts():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"cannot make network namespaces without {' and '.join(missing)}")
    with ExitStack() as stack:
        made, refusals = None, []
        for flags in (["--user", "--map-root-user"], []):
            try:
                made = make_hosts(stack, *flags)
                break
            except PermissionError as error:
                refusals.append(str(error))
        if made is None:
            pytest.skip(f"cannot make two linked network namespaces: {'; '.join(refusals)}")
        yield made


def meet_across(hosts, rank, size, _):
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in hosts[rank].namespaces:
        with Path(f"/proc/{hosts[rank].pid}/ns/{kind}").open() as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    os.environ |= {"GLOO_SOCKET_IFNAME": LINK, "LOCAL_WORLD_SIZE": "1"}
    return dist.TCPStore(ADDRESSES[0], PORT, size, is_master=rank == 0)


def train_with_a_split_backward():
    twins = Twins([mlp(), checkpointed(mlp())], ranks=2, microbatches=3, network="dgx-h100")
    assert twins.is_split()
    twins.train(3)


def test_train_step_across_hosts(hosts):
    with closing(Ranks(2, functools.partial(meet_across, hosts))) as ranks:
        ranks.run(train_with_a_split_backward)


@needs_host_backend
def test_dovetail_run_across_hosts_gives_the_bits_of_one_host(hosts, tmp_path):
    run = [BINARY, "run", ROOT / "examples/perceptron_fsdp.json", "--backend=host", "--steps=1"]
    subprocess.run(
        [*run, "--ranks=2", "--outputs", tmp_path / "one{rank}"], check=True, timeout=HANG_S
    )
    job = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    job |= {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": str(PORT)}
    ranks = [
        subprocess.Popen(
            [*host.prefix, *run, "--outputs", tmp_path / "two{rank}"], env=job | {"RANK": str(k)}
        )
        for k, host in enumerate(hosts)
    ]
    assert [rank.wait(HANG_S) for rank in ranks] == [0, 0]
    for k in range(2):
        assert (tmp_path / f"two{k}").read_bytes() == (tmp_path / f"one{k}").read_bytes()

"""A run that grows by one rank at a time ends up as if it had been imported at once."""

import gzip
import random
from pathlib import Path

import pytest
from cli_support import ROOT, report, table
from costs_support import Trace, columns, job, load, query
from import_support import query as sql

RANKS = 24
STEPS = 6


@pytest.fixture(autouse=True)
def _use_a_database_here(monkeypatch):
    monkeypatch.setenv("DOVETAIL_DB", "costs.db")


def collective(trace, name, group, members, elements, start_us, end_us):
    arguments = {"Collective name": name, "In msg nelems": elements, "dtype": "Float"}
    arguments |= {"Group size": len(members), "Process Group Name": group}
    arguments |= {"Process Group Ranks": str(list(members))}
    trace.call("record_param_comms", arguments, "nccl", 9, start_us, end_us - start_us)


def uneven_job(rng):
    """Some ranks are slow, some stop early, and only some products overlap the all-reduce."""
    files = []
    for rank in range(RANKS):
        trace = Trace(rank, RANKS, device="B" if rank == 20 else "A")
        host = range(rank // 4 * 4, rank // 4 * 4 + 4)
        slowness_us = rng.choice([0, 0, 40])
        for step in range(STEPS - (rng.random() < 0.2)):
            at = 1000 * step + 37 * step * step
            trace.matmul(at, rng.randint(20, 50) + slowness_us)
            trace.matmul(at + 100, 20 + rank, m=8)
            trace.matmul(at + (350 if rank % 12 == 11 else 250), rng.randint(20, 23), m=16)
            trace.all_reduce(at + rng.randint(150, 240), at + 300)
            collective(trace, "allgather", "tp", host, 64, at + rng.randint(400, 490), at + 500)
            collective(
                trace, "alltoall", "ep", host, rank + 1, at + rng.randint(600, 690), at + 700
            )
        files.append(trace.save(f"a-rank{rank}.json"))
    return files


def figures(path):
    calls = "rank, start_ns, group_name, wait_us, net_us, ranks_matched"
    instances = "min(start_ns), min(rank), count(*) FROM collectives GROUP BY instance"
    totals = "* FROM run_totals WHERE device_id"
    selections = ["* FROM operator_costs", "* FROM collective_costs", f"{calls} FROM collectives"]
    found = [sql(f"SELECT {it}", path) for it in [*selections, instances]]
    found.append([row[:2] + row[4:] for row in sql(f"SELECT {totals}", path)])
    return [sorted(rows, key=repr) for rows in found]


@pytest.mark.parametrize("seed", range(2))
def test_ranks_one_by_one_equal_all_at_once(seed):
    rng = random.Random(seed)
    files = uneven_job(rng)
    if seed:
        rng.shuffle(files)
    for count, file in enumerate(files, 1):
        load(file, "--run", "a")
        if count in (15, RANKS):
            load(*files[:count], "--run", "a", "--db", f"{count}.db")
            assert figures("costs.db") == figures(f"{count}.db")
    assert sql("SELECT count(*) FROM operator_quantiles") != [(0,)]
    table("costs", "forget", "a")
    for name in ("operator_quantiles", "group_members", "collective_instances"):
        assert sql(f"SELECT count(*) FROM {name}") == [(0,)]


def test_one_more_rank_does_not_read_the_others_samples():
    """Spoiling them behind dovetail's back shows it. Only rank 0's collectives are compared."""
    *files, last = job("a", [100] * 11 + [400])
    load(*files)
    sql("UPDATE operator_samples SET time_ns = 1")
    sql("UPDATE collective_samples SET time_ns = 1 WHERE recording_id > 1")
    load(last)
    assert query("SELECT samples, time_us, slowest_us FROM operator_costs") == [(36, 100, 400)]
    assert query("SELECT DISTINCT net_us, ranks_matched FROM collectives") == [(10, 12)]


def test_a_wait_is_unknown_until_another_rank_has_the_call():
    first, second = job("a", [100, 400])
    load(first)
    assert query("SELECT DISTINCT wait_us FROM collectives") == [(None,)]
    assert report("costs", "top", "--by", "collective")["top"][0]["wait_us"] is None
    assert " unknown " in table("costs", "top", "--by", "collective")
    load(Trace(1).matmul(0, 5).save("silent.json"), "--db", "silent.db", "--run", "a")
    load(first, "--db", "silent.db", "--run", "a")
    ranks = report("costs", "stragglers", "--db", "silent.db")["ranks"]
    assert columns(ranks, "late_us waited_us") == [(None, None)] * 2
    load(second)
    assert report("costs", "top", "--by", "collective")["top"][0]["wait_us"] == 3 * 300


def test_a_version_2_database_is_read_whole_and_takes_another_rank():
    """Its release wrote it, with the first two of these ranks. Never regenerate it."""
    files = job("a", [100, 400, 700])
    old = gzip.decompress((ROOT / "tests/cli/version2/costs.db.gz").read_bytes())
    Path("costs.db").write_bytes(old)
    waits = "SELECT DISTINCT rank, wait_us, net_us, ranks_matched FROM collectives ORDER BY 1"
    assert query(waits) == [(0, 300, 310, 2), (1, 0, 310, 2)]
    assert report("costs", "diff", "a", "a")["changes"][-1]["after_us"] == 310
    assert (sql("PRAGMA user_version"), Path("costs.db").read_bytes()) == ([(2,)], old)
    load(*files)
    load(*files, "--db", "new.db")
    assert query(waits) == [(0, 600, 10, 3), (1, 300, 10, 3), (2, 0, 10, 3)]
    assert figures("costs.db") == figures("new.db")

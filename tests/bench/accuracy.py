#!/usr/bin/env python3
"""Score the analytical model against the test rows of published GPU timings.

Each row becomes the ATen call that PyTorch would make for it, in a graph file that
`dovetail estimate` costs. SHARED holds the tables, in measurements/, and their scorer,
referee/accuracy.py.
"""

from __future__ import annotations

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, str]
Record = dict[str, Any]

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "hardware"
DEVICE_FILES = {"V100-PCIE-32GB": str(EXAMPLES / "v100-pcie.json")}
# Every other system runs on its device's default network.
NETWORKS = {"aws-p4de": "aws-p4d", "aws-p5": "aws-p5", "gcp-a3-mega": "gcp-a3-mega"}


class Graph:
    """A graph file in the making. Each call belongs to the row that was begun last."""

    def __init__(self) -> None:
        self.nodes: list[Record] = []
        self.groups: dict[str, Record] = {}
        self.row_of: dict[str, int] = {}
        self.rows: list[Row] = []

    def add(self, op: str, inputs: list[str], shape: list[int], **fields: Any) -> str:
        name = f"n{len(self.nodes)}"
        output = {"dtype": DTYPES[self.rows[-1]["dtype"]], "shape": shape}
        self.nodes.append({"name": name, "op": op, "inputs": inputs, "outputs": [output], **fields})
        self.row_of[name] = len(self.rows) - 1
        return name

    def inputs(self, *shapes: list[int]) -> list[str]:
        return [self.add("input", [], shape) for shape in shapes]

    def text(self) -> str:
        head = {"format": "dovetail-graph", "version": 1}
        return json.dumps({**head, "groups": self.groups, "nodes": self.nodes, "outputs": []})


def sizes(row: Row, *columns: str) -> list[int]:
    return [int(row[column]) for column in columns]


def add_matmul(graph: Graph, row: Row) -> None:
    batch, m, n, k = sizes(row, "batch", "m", "n", "k")
    graph.add("aten.bmm.default", graph.inputs([batch, m, k], [batch, k, n]), [batch, m, n])


def add_attention(graph: Graph, row: Row) -> None:
    query = sizes(row, "batch", "heads", "seq", "head_dim")
    key = sizes(row, "batch", "kv_heads", "seq", "head_dim")
    op = "aten._scaled_dot_product_flash_attention.default"
    graph.add(op, graph.inputs(query, key, key), query, attrs={"is_causal": row["causal"] == "1"})


def add_elementwise(graph: Graph, row: Row) -> None:
    shape = sizes(row, "rows", "cols")
    if row["op"] == "silu_mul":  # timed as one kernel, for which ATen has no operator
        gate = graph.add("aten.silu.default", graph.inputs(shape), shape)
        graph.add("aten.mul.Tensor", [gate, *graph.inputs(shape)], shape)
    elif row["op"] in ("add", "mul"):
        graph.add(f"aten.{row['op']}.Tensor", graph.inputs(shape, shape), shape)
    else:
        graph.add(f"aten.{row['op']}.default", graph.inputs(shape), shape)


def add_collective(graph: Graph, row: Row) -> None:
    ranks, hosts, size_bytes = sizes(row, "ranks", "hosts", "bytes")
    whole = size_bytes // (int(row["dtype"][2:]) // 8)
    op, sent, received = {
        "all_gather": ("all_gather_into_tensor", whole // ranks, whole),
        "reduce_scatter": ("reduce_scatter_tensor", whole, whole // ranks),
        "all_reduce": ("all_reduce", whole, whole),
        "all_to_all": ("all_to_all_single", whole, whole),
    }[row["collective"]]
    group = f"{ranks}on{hosts}"
    graph.groups[group] = {"size": ranks, "hosts": hosts}
    graph.add(f"_c10d_functional.{op}.default", graph.inputs([sent]), [received], group=group)


TABLES: dict[str, Callable[[Graph, Row], None]] = {
    "gemm": add_matmul,
    "attention": add_attention,
    "elementwise": add_elementwise,
    "collectives": add_collective,
}


def run_json(*command: str | Path) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def hardware_flags(row: Row) -> tuple[str, ...]:
    flags = ("--device", DEVICE_FILES.get(row["device"], row["device"]))
    network = NETWORKS.get(row.get("system", ""))
    return (*flags, "--network", network) if network else flags


def predict(table: Path, dovetail: Path, scratch: Path) -> list[Record]:
    graphs: dict[tuple[str, ...], Graph] = defaultdict(Graph)
    with table.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["split"] == "test":
                graph = graphs[hardware_flags(row)]
                graph.rows.append(row)
                TABLES[table.stem](graph, row)

    predictions: list[Record] = []
    for number, (flags, graph) in enumerate(graphs.items()):
        path = scratch / f"{table.stem}{number}.json"
        path.write_text(graph.text(), encoding="utf-8")
        log = run_json(dovetail, "estimate", path, "--costs", "model", *flags, "--json")
        times_us = [0.0] * len(graph.rows)
        for node in log["nodes"]:
            times_us[graph.row_of[node["name"]]] += node["cost_us"]
        for row, time_us in zip(graph.rows, times_us, strict=True):
            predictions.append({**row, "estimate_us": time_us})
    return predictions


def score(shared: Path, name: str, dovetail: Path, scratch: Path) -> Any:
    table = shared / "measurements" / f"{name}.csv"
    predictions = predict(table, dovetail, scratch)
    path = scratch / f"{name}.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(predictions[0]))
        writer.writeheader()
        writer.writerows(predictions)
    return run_json(sys.executable, shared / "referee" / "accuracy.py", table, path)


def print_line(label: str, errors: Record) -> None:
    figures = (f"{errors[key]:>8.1f}%" for key in ("median_pct", "p90_pct", "bias_pct"))
    print(f"{label:<18}{errors['rows']:>6}{''.join(figures)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="SHARED")
    parser.add_argument("dovetail", type=Path, metavar="DOVETAIL", help="the command to score")
    parser.add_argument("--by-device", action="store_true", help="add a line for each device")
    args = parser.parse_args()
    if not (args.shared / "measurements").is_dir():
        parser.error(f"{args.shared} has no measurements folder")

    print(f"{'model error':<18}{'rows':>6}{'median':>9}{'p90':>9}{'bias':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in TABLES:
            result = score(args.shared, name, args.dovetail.resolve(), Path(scratch))
            print_line(name, result["overall"])
            for device, errors in result["device"].items() if args.by_device else ():
                print_line(f"  {device}", errors)


if __name__ == "__main__":
    main()

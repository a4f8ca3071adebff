"""The part of gpu-check that trains with PyTorch, and compares predictions with measurements.

This process never imports PyTorch. Each mode runs in a process of its own, which can be killed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dovetail

MODES = {"eager": "eager", "compiled": "compiled", "enabled": "compiled with enable()"}
MOST_MODELLED_ERROR, MOST_PROFILED_ERROR, MOST_PEAK_ERROR = 0.25, 0.10, 0.10
MOST_PEAK_GROWTH = 1.02
# Relative. A GPU computes in bfloat16, and sums some gradients in no fixed order.
TOLERANCES = {"cuda": {"losses": 2e-3, "gradient_norms": 3e-2}}
TOLERANCES["cpu"] = {"losses": 1e-5, "gradient_norms": 1e-4}
FREE_NETWORK = {"format": "dovetail-network", "version": 1, "name": "free", "launch_us": 0}
FREE_NETWORK |= {"link_gb_per_s": 1e6, "nic_gb_per_s": 1e6}
FREE_NETWORK |= {"link_latency_us": 0, "nic_latency_us": 0}
# A rehearsal's time goes to compiling, which plain loops on one thread keep short.
REHEARSAL_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
}
DESCRIBE_GPU = "import torch; print(torch.__version__, torch.cuda.get_device_name(), sep='\\n')"

Verdict = tuple[str, str]


class Missing(Exception):
    """A check lacks what an earlier one, which has failed, should have left."""


class Check:
    def __init__(self, folder: Path, is_rehearsal: bool, limit_s: float) -> None:
        self.folder, self.is_rehearsal, self.limit_s = folder, is_rehearsal, limit_s
        self.start_s = time.monotonic()
        self.kind = "cpu" if is_rehearsal else "cuda"
        self.device = str(Path(dovetail.__file__).parent / "torch/_pass/rough_cpu.json")
        self.network = folder / "free-network.json"
        self.network.write_text(json.dumps(FREE_NETWORK))
        self.counts: Counter[str] = Counter()
        self.lines: list[str] = []

    def say(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)

    def report(self, name: str, check: Callable[..., Verdict], *arguments: Any) -> None:
        try:
            word, text = check(*arguments)
        except Missing as error:
            word, text = "SKIPPED", str(error)
        except Exception as error:  # the other checks go on
            word, text = "FAILED", f"{type(error).__name__}: {error}"
        self.counts[word] += 1
        self.say(f"{word:8} {name}: {text}")

    def run(self, name: str, *words: str | Path) -> str:
        """Returns what the command printed. One that hangs leaves time for the others."""
        log = self.folder / name / "log.txt"
        log.parent.mkdir()
        left_s = min(self.limit_s / 2, self.start_s + self.limit_s - time.monotonic())
        if left_s <= 0:
            raise TimeoutError(f"the {self.limit_s:.0f} seconds are up")
        variables = os.environ | (REHEARSAL_VARIABLES if self.is_rehearsal else {})
        with log.open("w") as file:
            process = subprocess.Popen(
                words, stdout=file, stderr=file, env=variables, start_new_session=True
            )
        try:
            status = process.wait(left_s)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"stopped after {left_s:.0f} s; see {name}/log.txt") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        text = log.read_text(errors="replace")
        if status:
            errors = re.findall(r"[\w.]*(?:Error|Exception): .*", text)
            cause = (errors or text.strip().splitlines() or ["no output"])[-1]
            raise ChildProcessError(f"exit status {status}: {cause[:600]}; see {name}/log.txt")
        return text

    def worker(self, mode: str) -> list[str | Path]:
        script = Path(__file__).with_name("training_run.py")
        return [sys.executable, script, self.kind, mode, self.folder / mode]

    def figure(self, mode: str, key: str) -> Any:
        with contextlib.suppress(FileNotFoundError, KeyError):
            return json.loads((self.folder / mode / "figures.json").read_text())[key]
        raise Missing(f"the run '{MODES[mode]}' did not get that far")

    # Running

    def find_gpu(self) -> Verdict:
        version, self.device = self.run("gpu", sys.executable, "-c", DESCRIBE_GPU).splitlines()[-2:]
        return "passed", f"{self.device}, PyTorch {version}"

    def train(self, mode: str) -> Verdict:
        self.run(mode, *self.worker(mode))
        losses = self.figure(mode, "losses")
        falls = all(map(math.isfinite, losses)) and losses[-1] < losses[0]
        text = f"the loss goes from {losses[0]:.5f} to {losses[-1]:.5f} in {len(losses)} steps"
        return "passed" if falls else "FAILED", text

    def record(self) -> Verdict:
        if self.is_rehearsal:
            return "SKIPPED", "it needs a GPU"
        folder = self.folder / "recorded"
        database = dovetail.Database(folder / "costs.db")
        words = ("profile", "--db", database.path, "--keep", folder, "--", *self.worker("recorded"))
        self.run("recorded", sys.executable, "-m", "dovetail", *words)
        names = [row["name"] for row in database.top()]
        size_bytes = sum(file.stat().st_size for file in folder.glob("*/*"))
        text = f"{size_bytes / 1024:.0f} KiB; most time went to {', '.join(names[:3]) or 'nothing'}"
        return "passed" if "aten.mm" in names else "FAILED", text

    def with_and_without(self, name: str) -> Verdict:
        script = Path(__file__).with_name(f"training_{name}.py")
        self.run(name, sys.executable, script, self.kind, self.folder / name)
        figures = json.loads((self.folder / name / "figures.json").read_text())
        pairs = zip(figures["losses"], figures["default_losses"], strict=True)
        error = max(abs(got / wanted - 1) for got, wanted in pairs)
        holds, text = error <= TOLERANCES[self.kind]["losses"], f"the losses differ by {error:.1e}"
        if figures["peak_bytes"]:
            ratio = figures["peak_bytes"] / figures["predicted_bytes"]
            holds &= ratio <= MOST_PEAK_GROWTH
            text += f", and the peak is {ratio:.3f} times the predicted one"
        return "passed" if holds else "FAILED", text

    # Comparing

    def same_training(self, mode: str, reference: str) -> Verdict:
        differences, is_equal = [], True
        for key, tolerance in TOLERANCES[self.kind].items():
            own = self.figure(mode, "enabled")[key] if mode == "eager" else self.figure(mode, key)
            pairs = zip(own, self.figure(reference, key), strict=True)
            errors = [abs(got / wanted - 1) for got, wanted in pairs]
            is_equal &= all(error <= tolerance for error in errors)
            differences.append(f"{key.replace('_', ' ')} {max(errors):.1e} (of {tolerance:.0e})")
        return "passed" if is_equal else "FAILED", f"they differ by: {', '.join(differences)}"

    def same_peak(self) -> Verdict:
        ratio = self.figure("enabled", "peak_bytes") / self.figure("compiled", "peak_bytes")
        text = f"{ratio:.3f} times stock's, with a target of {MOST_PEAK_GROWTH}"
        return "passed" if ratio <= MOST_PEAK_GROWTH else "FAILED", text

    def step(self, mode: str, is_profiled: bool) -> Verdict:
        measured_ms = self.figure(mode, "step_ns") / 1e6
        most_error = MOST_PROFILED_ERROR if is_profiled else MOST_MODELLED_ERROR

        def predict_ms() -> float:
            plans = self.simulate(mode, self.import_profile(mode) if is_profiled else "none")
            return sum(plan.step_ns for plan in plans) / 1e6

        return self.compare(predict_ms, measured_ms, "ms", most_error)

    def peak(self, mode: str) -> Verdict:
        def predict_mib() -> float:
            if mode == "eager":
                (plan,) = self.simulate(mode, "none")
                return (plan.peak_bytes - self.figure(mode, "input_bytes")) / 2**20
            self.figure("enabled", "losses")
            log = (self.folder / "enabled/log.txt").read_text(errors="replace")
            peaks = re.findall(r"peak ([\d.]+) -> ([\d.]+) MiB", log)
            if len(peaks) != 2:
                raise ValueError(f"enable() logged {len(peaks)} peaks for two graphs")
            return max(float(pair[mode == "enabled"]) for pair in peaks)

        measured_mib = self.figure(mode, "peak_bytes") / 2**20
        return self.compare(predict_mib, measured_mib, "MiB", MOST_PEAK_ERROR)

    def compare(
        self, predict: Callable[[], float], measured: float, unit: str, most_error: float
    ) -> Verdict:
        text = f"measured {measured:.2f} {unit}"
        try:
            predicted = predict()
        except (Missing, dovetail.Error, OSError, ValueError) as error:
            word = "SKIPPED" if isinstance(error, Missing) else "FAILED"
            return word, f"{text}, but there is no prediction: {error}"
        error = predicted / measured - 1
        text = f"predicted {predicted:.2f} {unit}, {text}: {error:+.1%}"
        if self.is_rehearsal:
            return "shown", text
        word = "passed" if abs(error) <= most_error else "FAILED"
        return word, f"{text}, with a target of {most_error:.0%}"

    # Predicting

    def import_profile(self, mode: str) -> dovetail.Database:
        trace = self.folder / mode / "profile.json"
        if not trace.exists():
            raise Missing("the run left no profile")
        database = dovetail.Database(trace.with_name("costs.db"))
        (entry,) = database.import_files(trace, device="CPU" if self.is_rehearsal else None)
        for note in entry["notes"]:
            self.say(f"{'':8} the import notes: {note}")
        if not entry["operators"]:
            raise ValueError("the profile gave no operator's time")
        return database

    def simulate(self, mode: str, db: str | dovetail.Database) -> list[dovetail.Plan]:
        """Each graph of the step, on a network that takes no time."""
        source = "eager" if mode == "eager" else "enabled"
        self.figure(source, "input_bytes" if mode == "eager" else "losses")
        paths = sorted((self.folder / source).glob("*.graph.json"))
        if len(paths) != (1 if mode == "eager" else 2):
            raise ValueError(f"{len(paths)} graphs were saved; see {source}/log.txt")
        plans, hardware = [], {"device": self.device, "network": self.network}
        for path in paths:
            if mode == "enabled":
                plan = path.with_name(path.name.replace(".graph.", ".plan."))
                order = json.loads(plan.read_text())["order"]
            else:
                nodes = json.loads(path.read_text())["nodes"]
                order = [node["name"] for node in nodes if node["op"] != "input"]
            plans.append(dovetail.check(path, order, db=db, kernels="pytorch", **hardware))
        return plans

    def run_all(self) -> None:
        if self.is_rehearsal:
            self.say("This is a rehearsal on the CPU at tiny sizes. It says nothing about a GPU.")
        else:
            self.report("PyTorch's GPU", self.find_gpu)
            if self.counts["FAILED"]:
                return
        for mode, name in MODES.items():
            self.report(f"training, {name}", self.train, mode)
            if mode == "eager":  # it is quick, and compiling may use up the time
                self.report("a recording by the collector", self.record)
                self.report("FSDP2 with tune_fsdp() against without", self.with_and_without, "fsdp")
        self.report("train_step() against eager", self.with_and_without, "step")
        self.report("eager with enable() against eager", self.same_training, "eager", "eager")
        for mode, reference in (("compiled", "eager"), ("enabled", "compiled")):
            name = f"{MODES[mode]} against {MODES[reference]}"
            self.report(name, self.same_training, mode, reference)
        self.report("the measured peak with enable()", self.same_peak)
        for mode, name in MODES.items():
            self.report(f"{name}, step from the model", self.step, mode, False)
            self.report(f"{name}, step from its profile", self.step, mode, True)
            self.report(f"{name}, peak", self.peak, mode)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for training.txt and training.tar.gz")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at tiny sizes")
    parser.add_argument("--seconds", type=float, default=280, help="the time limit (default: 280)")
    arguments = parser.parse_args()
    if find_spec("torch") is None:
        print(f"SKIPPED  training: {sys.executable} has no PyTorch; set PYTHON")
        return 0
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder for results: {error}")
    with tempfile.TemporaryDirectory(prefix="dovetail-gpu-check-") as scratch:
        folder = Path(scratch, "training")
        folder.mkdir()
        check = Check(folder, arguments.rehearse, arguments.seconds)
        try:
            check.run_all()
        finally:
            stem = str(arguments.out.absolute() / "training")
            archive = shutil.make_archive(stem, "gztar", scratch, "training")
            counts = [
                f"{check.counts[word]} {word.lower()}" for word in ("passed", "SKIPPED", "FAILED")
            ]
            check.say(
                f"{', '.join(counts)} in {time.monotonic() - check.start_s:.0f} s; see {archive}"
            )
            Path(f"{stem}.txt").write_text("\n".join(check.lines) + "\n")
    return int(check.counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Small profiler traces whose steps can be worked out by hand. Times are in microseconds."""

import json
from pathlib import Path

from cli_support import report

MAIN, SIDE = 7, 20


class Trace:
    """Launches take no time, and `clock` shifts the whole rank."""

    def __init__(self, rank=None, ranks=2, clock=0, device="NVIDIA H100 80GB HBM3"):
        self.events, self.clock, self.calls = [], 1_700_000_000_000_000 + clock, 0
        self.ranks = ranks
        self.head = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": device}]}
        if rank is not None:
            self.head["distributedInfo"] = {"rank": rank, "world_size": ranks}

    def span(self, category, name, start, end, thread=1, **arguments):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread}
        self.events.append(
            event | {"ts": self.clock + start, "dur": end - start, "args": arguments}
        )
        return self

    def step(self, number, start, end):
        return self.span("user_annotation", f"ProfilerStep#{number}", start, end)

    def loader(self, start, end):
        return self.span("user_annotation", "enumerate(DataLoader)#_Iter.__next__", start, end)

    def sync(self, start, end, name="cudaStreamSynchronize"):
        self.calls += 1
        return self.span("cuda_runtime", name, start, end, correlation=self.calls)

    def work(self, category, name, call, start, end, stream=MAIN, back=None, **arguments):
        """`call` is None for work whose launch was not recorded, and `back` is when it returns."""
        self.calls += 1
        if call is not None:
            launch = "cudaLaunchKernel" if category == "kernel" else "cudaMemcpyAsync"
            self.span("cuda_runtime", launch, call, back or call, correlation=self.calls)
        arguments |= {"device": 0, "stream": stream, "correlation": self.calls}
        return self.span(category, name, start, end, stream, **arguments)

    def kernel(self, call, start, end, name="gemm", **more):
        return self.work("kernel", name, call, start, end, **more)

    def product(self, call, start, end, size):
        dims = {"Input Dims": [[size, size]] * 2, "Input type": ["c10::BFloat16"] * 2}
        self.span("cpu_op", "aten::mm", call - 1, call + 1, **dims)
        return self.kernel(call, start, end, "void gemm<float>(float*)")

    def copy(self, call, start, end, memory="Pinned", **more):
        return self.work(
            "gpu_memcpy", f"Memcpy HtoD ({memory} -> Device)", call, start, end, **more
        )

    def collective(self, call, start, end, name="allreduce", size=1_000_000, stream=SIDE, **more):
        arguments = {"Collective name": name, "In msg nelems": size, "Out msg nelems": size}
        arguments |= {"dtype": "Byte", "Group size": self.ranks, "Process Group Name": "0"}
        kernel = "ncclDevKernel_Generic"
        return self.kernel(call, start, end, kernel, stream=stream, **(arguments | more))

    def save(self, name="trace.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(json.dumps(self.head | {"traceEvents": self.events}))
        return name


def explain(*arguments):
    """Each Trace is saved as a file of its own."""
    saved = [a.save(f"{k}.json") if isinstance(a, Trace) else a for k, a in enumerate(arguments)]
    return report("explain", *saved)


def predictions(result):
    return {row["change"]: row["step_us"] for row in result["what_if"]}


def data_parallel(rank, delay=0, compute=4000, peer_ready=4000, clock=0, name="gemm"):
    """Computes, reduces 1 MB in 2 ms once both ranks are ready, and updates for 1 ms."""
    ready = delay + compute
    end = max(ready, peer_ready) + 2000
    trace = Trace(rank, clock=clock).step(1, 0, delay + 100)
    trace.kernel(delay, delay, ready, name).collective(delay + 10, ready, end)
    return trace.kernel(delay + 20, end, end + 1000, "update")

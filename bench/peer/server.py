"""A Python peer's end of the pipe. protocol.h describes the requests."""

import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Settings = dict[str, str]
Step = Callable[[], list[Any]]

THREADS = int(os.environ["OMP_NUM_THREADS"])


class Workload(NamedTuple):
    step: Step
    # Does a step and gives what spool's does, where `step` does not. It is not timed.
    check: Step | None = None
    # Takes a training step back to its first parameters.
    reset: Callable[[], None] = lambda: None
    # A call of `step` may do several steps. Each of them then gives one output to `check`.
    steps_per_call: int = 1


Prepare = Callable[[Settings, list[Any]], Workload]


class Server:
    """Each of `workloads` does all that is not timed, once for each setup and `load`. Its settings
    hold its own name, as "workload"."""

    def __init__(self, **workloads: Prepare) -> None:
        self.workloads = workloads
        self.requests = sys.stdin.buffer
        # Whatever a library prints must not reach the pipe.
        self.replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self.inputs: list[Any] = []
        self.prepared: dict[tuple[str, ...], Workload] = {}

    def from_numpy(self, array: Any) -> Any:
        return array

    def to_numpy(self, output: Any) -> Any:
        return output

    def configure(self, settings: Settings) -> None:
        """Applies a request's settings to the library as a whole."""

    def seconds_of(self, step: Step, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return time.perf_counter() - start

    def serve(self, name: str) -> None:
        self.send_line(name)
        while line := self.requests.readline():
            verb, *words = line.decode().split()
            try:
                getattr(self, verb)(*words)
            except Exception as error:
                self.send_line(repr(error))

    def load(self) -> None:
        self.prepared.clear()
        self.inputs = [self.receive_array() for _ in range(int(self.requests.readline()))]
        self.send_line("ok")

    def check(self, steps: str, *setup: str) -> None:
        workload = self.start(*setup)
        step = workload.check or workload.step
        results = (output for _ in range(int(steps)) for output in step())
        if workload.steps_per_call > 1:
            results = (output for output in step()[: int(steps)])
        outputs = [np.asarray(self.to_numpy(output), np.float32, order="C") for output in results]
        self.send_line("ok")
        self.send_line(len(outputs))
        for output in outputs:
            self.send_line(" ".join(map(str, output.shape)))
            self.replies.write(output.data)
        self.replies.flush()

    def time(self, warm_up: str, steps: str, *setup: str) -> None:
        step, _, _, steps_per_call = self.start(*setup)
        for _ in range(math.ceil(int(warm_up) / steps_per_call)):
            step()
        calls = math.ceil(int(steps) / steps_per_call)
        seconds = self.seconds_of(step, calls) * int(steps) / (calls * steps_per_call)
        self.send_line("ok")
        self.send_line(seconds)

    def start(self, name: str, *words: str) -> Workload:
        settings = dict(word.split("=") for word in words) | {"workload": name}
        self.configure(settings)
        key = (name, *words)
        if key not in self.prepared:
            self.prepared[key] = self.workloads[name](settings, self.inputs)
        workload = self.prepared[key]
        workload.reset()
        return workload

    def send_line(self, value: object) -> None:
        self.replies.write(f"{value}\n".encode())
        self.replies.flush()

    def receive_array(self) -> Any:
        array = np.empty([int(size) for size in self.requests.readline().split()], np.float32)
        self.requests.readinto(array.ravel().data)  # type: ignore[union-attr]
        return self.from_numpy(array)

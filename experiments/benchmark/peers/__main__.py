"""Each line of input names a task and a count. Each line of output is its seconds, or null."""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from importlib import metadata

import torch

from experiments.benchmark.peers import flow, hugging_face
from experiments.benchmark.peers.shared import GPU, Task, Wrap, compiled, eager

_MAKERS: dict[str, Callable[[Wrap], Task]] = {
    "pdt_paper": functools.partial(hugging_face.pdt_update, "paper"),
    "pdt_small": functools.partial(hugging_face.pdt_update, "small"),
    "update": hugging_face.dt_update,
    "action": hugging_face.action,
    "episode": hugging_face.episode,
    "flow_update": flow.update,
    "flow_action": flow.action,
}


def make(kind: str, mode: str) -> Task | None:
    if not mode.startswith("d3rlpy"):
        return _MAKERS[kind](compiled if mode == "compiled" else eager)
    if not any(metadata.distributions(name="d3rlpy")):
        return None
    from experiments.benchmark.peers import d3rlpy_methods as methods

    if kind in ("dt", "atari"):
        return methods.dt_update() if kind == "dt" else methods.atari_update()
    return methods.baseline_update(kind, samples=mode == "d3rlpy")


@functools.cache
def build(name: str) -> Task | None:
    if (task := make(*name.split("-"))) is not None:
        is_slow = name.startswith(("episode", "atari")) or ("pdt_paper" in name and not GPU)
        for _ in range(1 if is_slow else 4):
            task()
    return task


def seconds_each(name: str, count: int) -> float | None:
    if (task := build(name)) is None:
        return None
    wait = torch.cuda.synchronize if GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        task()
    wait()
    return (time.perf_counter() - start) / count


def main() -> None:
    names = ("torch", "transformers", "d3rlpy")
    found = [package for name in names for package in metadata.distributions(name=name)]
    print(json.dumps({package.name: package.version for package in found}), flush=True)
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            seconds = seconds_each(*json.loads(line))
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()

"""PyTorch, NumPy, SciPy and safetensors, for the cases of ../sweep/tasks.cpp."""

import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import safetensors.torch
import scipy.io
import scipy.sparse
import torch
from server import Settings, Workload
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate
from torch_server import SettledServer
from torch_sweep import operands_of

Named = dict[str, Any]


def timed(work: Callable[[], Any], results: Callable[[], list[Any]]) -> Workload:
    def check() -> list[Any]:
        work()
        return results()

    return Workload(work, check)


def separate(x: Any) -> list[Any]:
    return [part.clone() for part in x]


def parameters_of(x: list[Any]) -> list[Any]:
    parameters = separate(x[0]) if len(x) == 1 else x[:1]
    for p in parameters:
        p.requires_grad_()
        used = p if len(x) == 1 else torch.embedding(p, x[1], sparse=True)
        used.backward(used.detach().clone())
    return parameters


def way_of(settings: Settings) -> dict[str, bool]:
    """The option that chooses among the implementations of an optimiser or of clipping."""
    if "way" not in settings:
        return {}
    return {"foreach": False} if settings["way"] == "loop" else {settings["way"]: True}


def stepping(settings: Settings, x: list[Any]) -> Workload:
    parameters = parameters_of(x)
    # As in spool, 16-bit parameters have float32 masters, without which small updates are lost.
    is_half = x[0].itemsize == 2
    masters = parameters_of([x[0].float()]) if is_half else parameters
    gradients, wide_gradients = ([p.grad for p in group] for group in (parameters, masters))
    names = {"adam": "Adam", "adamw": "AdamW", "sparse_adam": "SparseAdam"}
    options = {"momentum": float(settings["momentum"])} if "momentum" in settings else {}
    kind = getattr(torch.optim, names.get(settings["op"], "SGD"))
    optimizer = kind(masters, lr=0.1, **options, **way_of(settings))
    scaler = torch.amp.GradScaler("cpu", 1, growth_interval=1 << 30, enabled="scaler" in settings)
    scaler.scale(torch.ones(()))

    @torch.no_grad()
    def step() -> None:
        if is_half:
            torch._foreach_copy_(wide_gradients, gradients)
        scaler.step(optimizer)
        scaler.update()
        if is_half:
            torch._foreach_copy_(parameters, masters)

    return timed(step, lambda: [torch.stack(parameters)])


def clipping(settings: Settings, x: list[Any]) -> Workload:
    parameters, clip = parameters_of(x), getattr(torch.nn.utils, settings["op"] + "_")
    limits = (0.999**step for step in itertools.count(1))
    return timed(
        lambda: clip(parameters, next(limits), **way_of(settings)),
        lambda: [parameters[0].grad, parameters[-1].grad],
    )


def lbfgs(settings: Settings, x: list[Any]) -> Workload:
    def step() -> list[Any]:
        w = torch.zeros_like(x[0], requires_grad=True)

        def evaluate() -> Any:
            w.grad = None
            loss = (w * x[0] - 1).square().sum()
            loss.backward()
            return loss.detach()

        torch.optim.LBFGS([w], tolerance_grad=0, tolerance_change=0).step(evaluate)
        return [w]

    return Workload(step)


def passes(settings: Settings, size: int, batch_at: Callable[[Any], Any]) -> Workload:
    """`batch_at` makes a whole batch from a tensor of indices, as the fastest data sets do."""
    batch, workers = int(settings["batch"]), int(settings.get("workers", "prefetch" in settings))
    loader = DataLoader(
        range(size),
        batch,
        shuffle=True,
        num_workers=workers,
        collate_fn=lambda indices: batch_at(torch.tensor(indices)),
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,  # No other way can send a lambda.
    )

    def one_pass() -> Iterable[Any]:
        if settings["way"] == "loader":
            return loader
        return map(batch_at, torch.randperm(size).split(batch))

    return timed(
        lambda: all(True for _ in one_pass()),
        lambda: [sum(values.double().square().sum() for values, _ in one_pass())],
    )


def batches(settings: Settings, x: list[Any]) -> Workload:
    images, labels, mapped = x[0], torch.arange(len(x[0])), settings.get("map")

    def augment(image: Any) -> Any:
        return image.flip(-1).mul_(0.5).add_(1)

    def batch_at(indices: Any) -> Any:
        if mapped == "each":
            return default_collate([(augment(images[i]), labels[i]) for i in indices.tolist()])
        chosen = images.index_select(0, indices)
        return augment(chosen) if mapped else chosen, labels.index_select(0, indices)

    return passes(settings, len(images), batch_at)


def padded_batches(settings: Settings, x: list[Any]) -> Workload:
    sequences = [sequence[cut:].clone() for sequence, cut in zip(*x)]
    lengths = x[0].size(1) - x[1]

    def batch_at(indices: Any) -> Any:
        chosen = [sequences[i] for i in indices.tolist()]
        return pad_sequence(chosen, batch_first=True), lengths[indices]

    return passes(settings, len(sequences), batch_at)


def flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def file_work(
    settings: Settings, save: Callable[[str], Any], load: Callable[[str], Any], suffix: str = ""
) -> Workload:
    folder = tempfile.TemporaryDirectory()

    def write() -> None:
        """As in spool, the file is replaced whole or not at all, and is on the disk at the end."""
        save(f"{folder.name}/new{suffix}")
        flush(f"{folder.name}/new{suffix}")
        os.replace(f"{folder.name}/new{suffix}", f"{folder.name}/file")
        flush(folder.name)

    def read() -> Any:
        return load(f"{folder.name}/file")

    write()
    work = write if settings.get("pass") == "save" else read
    return timed(work, lambda: [torch.stack([torch.as_tensor(part) for part in read()])])


def named(tensors: Iterable[Any]) -> Named:
    return {f"weight{1_000_000 + i}": x for i, x in enumerate(tensors)}


def npy(settings: Settings, x: list[Any]) -> Workload:
    array = x[0].numpy()
    return file_work(settings, lambda to: np.save(to, array), lambda at: [np.load(at)], ".npy")


def npz(settings: Settings, x: list[Any]) -> Workload:
    save = np.savez_compressed if "compress" in settings else np.savez
    arrays = named(x[0].numpy())
    return file_work(
        settings, lambda to: save(to, **arrays), lambda at: [*np.load(at).values()], ".npz"
    )


def save_tensors(settings: Settings, tensors: Named, path: str) -> None:
    (torch.save if settings["way"] == "pickle" else safetensors.torch.save_file)(tensors, path)


def load_tensors(settings: Settings, path: str, may_map: bool) -> Named:
    """Unless `may_map`, the tensors have memory of their own, as spool's do."""
    if settings["way"] == "pickle":
        return torch.load(path, mmap=may_map)
    tensors = safetensors.torch.load_file(path, backend=settings["way"])
    is_ready = may_map or settings["way"] == "pread"
    return tensors if is_ready else {name: x.clone() for name, x in tensors.items()}


def tensor_file(settings: Settings, x: list[Any]) -> Workload:
    tensors = named(separate(x[0]))
    return file_work(
        settings,
        lambda to: save_tensors(settings, tensors, to),
        lambda at: load_tensors(settings, at, may_map=False).values(),
    )


def in_place(settings: Settings, saved: Named, live: Named, count: int) -> Workload:
    """Loading copies from the file into `live`, whose first `count` tensors are compared."""

    def load(path: str) -> list[Any]:
        stored = load_tensors(settings, path, may_map=True)
        torch._foreach_copy_([*live.values()], [stored[name] for name in live])
        return [*live.values()][:count]

    return file_work(settings, lambda to: save_tensors(settings, saved, to), load)


def load_model(settings: Settings, x: list[Any]) -> Workload:
    model = named(separate(torch.zeros(x[0].shape)))
    return in_place(settings, named(separate(x[0])), model, len(model))


def checkpoint(settings: Settings, x: list[Any]) -> Workload:
    adam = torch.optim.Adam(parameters := parameters_of(x))
    adam.step()
    averages = (value for state in adam.state.values() for value in state.values())
    state = named(x.detach() for x in (*parameters, *averages))
    return in_place(settings, state, state, len(parameters))


def matrix_of(settings: Settings, columns: Any) -> Any:
    size, degree = columns.shape
    values = np.sin(np.arange(size * degree)).astype(settings.get("dtype", "float32"))
    at = np.arange(size, dtype=np.int32).repeat(degree), columns.int().numpy().ravel()
    return scipy.sparse.csr_array((values, at), (size, size))


def matrix_market(settings: Settings, x: list[Any]) -> Workload:
    a = matrix_of(settings, x[0])
    if settings.get("pass") != "save":
        a = a.tocsc().astype(np.float64)  # Both sides then read the same lines in the same order.
    return file_work(
        settings,
        lambda to: scipy.io.mmwrite(to, a, symmetry="general"),
        lambda at: [scipy.io.mmread(at).tocsr().data],
        ".mtx",
    )


def rearranging(settings: Settings, x: list[Any]) -> Workload:
    a, op, axis = matrix_of(settings, x[0]), settings["op"], int(settings.get("axis", 0))
    b = matrix_of(settings, x[1]) if op == "sparse_kron" else None
    chosen = x[1].numpy() if op == "sparse_gather" else slice(len(x[0]) // 4, len(x[0]) // 2)

    def step() -> list[Any]:
        if op == "sparse_concat":
            result = (scipy.sparse.hstack if axis else scipy.sparse.vstack)([a, a], "csr")
        elif op == "sparse_kron":
            result = scipy.sparse.kron(a, b, "csr")
        else:
            result = a[:, chosen] if axis else a[chosen]
        if op == "sparse_gather" and axis:  # Only these rows are out of order.
            result.sort_indices()
        return [result.data]

    return Workload(step)


def sparse_reduce(settings: Settings, x: list[Any]) -> Workload:
    a, dense = matrix_of(settings, x[0]), x[1].requires_grad_()
    matrix = torch.sparse_csr_tensor(a.indptr, a.indices, a.data, a.shape)
    reduce = {"max": "amax", "min": "amin"}.get(settings["reduce"], settings["reduce"])

    def step() -> list[Any]:
        y = torch.sparse.mm(matrix, dense, reduce)
        return [y, *torch.autograd.grad(y, dense, dense.detach())]

    return Workload(step)


def graph_conv(settings: Settings, x: list[Any]) -> Workload:
    """What PyTorch Geometric's GCNConv computes from a cached CSR matrix."""
    a = matrix_of(settings, x[0])
    a.setdiag(1)
    a.data[:] = 1
    scale = scipy.sparse.diags_array(a.sum(1) ** -0.5)
    a = (scale @ a @ scale).sorted_indices()
    matrix = torch.sparse_csr_tensor(a.indptr, a.indices, a.data, a.shape)
    leaves = [leaf.requires_grad_() for leaf in (x[1], x[2], x[2].new_zeros(len(x[2])))]

    def step() -> list[Any]:
        y = torch.sparse.mm(matrix, x[1] @ x[2].T, "sum") + leaves[2]
        return list(torch.autograd.grad(y, leaves, y.detach()))

    return Workload(step)


TASKS: dict[str, Callable[[Settings, list[Any]], Workload]] = {
    **dict.fromkeys(["sgd", "adam", "adamw", "sparse_sgd", "sparse_adam"], stepping),
    **dict.fromkeys(["clip_grad_norm", "clip_grad_value"], clipping),
    **dict.fromkeys(["sparse_concat", "sparse_slice", "sparse_gather", "sparse_kron"], rearranging),
    **{task.__name__: task for task in (lbfgs, batches, padded_batches, sparse_reduce, graph_conv)},
    **{task.__name__: task for task in (npy, npz, load_model, checkpoint, matrix_market)},
    "safetensors": tensor_file,
}


class TaskServer(SettledServer):
    def __init__(self) -> None:
        super().__init__(task=self.prepare)

    def prepare(self, settings: Settings, inputs: list[Any]) -> Workload:
        x = [operand.detach().clone() for operand in operands_of(settings, inputs)]
        return TASKS[settings["op"]](settings, x)

    def to_numpy(self, output: Any) -> Any:
        return super().to_numpy(torch.as_tensor(output))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    TaskServer().serve("Python")

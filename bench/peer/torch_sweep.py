"""Answers spool_bench's requests with PyTorch, for the cases of ../sweep/cases.txt."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy
import torch
from server import Server, Settings, Step, Workload
from torch.nn import functional
from torch_server import SettledServer

warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")

Call = Callable[[], Any]


def bind(op: str, settings: Settings, x: list[Any]) -> Call:
    """The op on these operands, with all that Python can do beforehand done."""
    axis = int(settings.get("axis", 0))
    axes = [int(word) for word in settings["axes"].split(",")] if "axes" in settings else None
    number = float(settings.get("number", 0))
    count, border = int(number), settings.get("border", "constant")
    kernel, padding = (int(settings.get(key, 0)) for key in ("kernel", "padding"))
    stride, dilation, groups = (int(settings.get(k, 1)) for k in ("stride", "dilation", "groups"))
    to = getattr(torch, settings.get("to", "float32"))
    a, b, c, d, e = [*x, None, None, None, None][:5]
    spatial: Any = getattr(functional, f"{op}{a.dim() - 2}d", None)
    method = settings.get("method", "nearest")
    if not method.startswith("nearest"):
        method = ["", "bi", "tri"][a.dim() - 3] + method
    inner = (*[slice(None)] * (axis % a.dim()), slice(1, -1, stride))

    def gather() -> Any:
        if axis == 0 and a.dim() == 2:
            return torch.embedding(a, b)
        return a.index_select(axis, b)

    def ctc_loss() -> Any:
        frames, labels, blank = a.size(0) - c, b.size(1) - d, a.size(2) - 1
        return functional.ctc_loss(a.log_softmax(2), b, frames, labels, blank, "none")

    def ctc_greedy_decode() -> Any:
        best = a.argmax(2).T
        is_kept = (best != 0) & (torch.arange(len(a), device=a.device) < len(a) - b[:, None])
        is_kept[:, 1:] &= best[:, 1:] != best[:, :-1]
        places = is_kept.cumsum(1)
        labels = best.new_full((len(best), int(places[:, -1].max()) + 1), -1)
        return labels.scatter_(1, places * is_kept, best)[:, 1:]

    def resize() -> Any:
        return functional.interpolate(a, count, mode=method, antialias="antialias" in settings)

    calls: dict[str, Call] = {
        "clamp": lambda: a.clamp(-1, 1),
        "gelu_tanh": lambda: functional.gelu(a, approximate="tanh"),
        "equal": lambda: a.eq(b),
        "where": lambda: torch.where(a, b, number if c is None else c),
        "astype": lambda: a.to(to),
        "contiguous": lambda: a.contiguous(),
        "flip": lambda: a.flip(axes),
        "pad": lambda: functional.pad(a, [padding] * 4, border),
        "roll": lambda: a.roll(count, axis),
        "tile": lambda: a.tile(axes),
        "repeat_interleave": lambda: a.repeat_interleave(count, axis),
        "resize": resize,
        "slice": lambda: a[inner],
        "concat": lambda: torch.cat(x, axis),
        "stack": lambda: torch.stack(x, axis),
        "sum": lambda: a.sum(axes),
        "mean": lambda: a.mean(axes),
        "prod": lambda: a.prod(*axes or []),
        "max": lambda: a.amax(axes or []),
        "argmax": lambda: a.argmax(*axes or []),
        "any": lambda: a.any(*axes or []),
        "logsumexp": lambda: a.logsumexp(axes or list(range(a.dim()))),
        "var": lambda: a.var(axes),
        "norm": lambda: torch.linalg.vector_norm(a, dim=axes),
        "cumsum": lambda: a.cumsum(axis),
        "gather": gather,
        "index_add": lambda: a.index_add(axis, b, c),
        "take_along_axis": lambda: a.gather(axis, b),
        "scatter_add": lambda: a.scatter_add(axis, b, c),
        "index_copy": lambda: a.index_copy(axis, b, c),
        "scatter": lambda: a.scatter(axis, b, c),
        "argsort": lambda: a.argsort(stable=True),
        "one_hot": lambda: a.new_zeros(len(a), count, dtype=torch.float32).scatter_(
            1, a[:, None], 1
        ),
        "multinomial": lambda: a.gather(-1, a.multinomial(count)),
        "multinomial_with_replacement": lambda: a.gather(-1, a.multinomial(count, True)),
        "dropout": lambda: torch.dropout(a, number, True),
        "channel_dropout": lambda: torch.feature_dropout(a, number, True),
        "softmax": lambda: a.softmax(axis),
        "log_softmax": lambda: a.log_softmax(axis),
        "cross_entropy": lambda: functional.cross_entropy(a, b, label_smoothing=number),
        "bce": lambda: functional.binary_cross_entropy(a, b),
        "bce_with_logits": lambda: functional.binary_cross_entropy_with_logits(a, b),
        "ctc_loss": ctc_loss,
        "ctc_greedy_decode": ctc_greedy_decode,
        "polygamma": lambda: torch.polygamma(count, a),
        "huber_loss": lambda: functional.huber_loss(a, b),
        "log_ndtr": lambda: torch.special.log_ndtr(a),
        "jacobian": lambda: torch.func.jacfwd(lambda v: torch.tanh(a @ v))(b),
        "batch_norm": lambda: torch.batch_norm(a, b, c, d, e, d is None, 0.1, 1e-5, False),
        "layer_norm": lambda: torch.layer_norm(a, a.shape[-1:], b, c),
        "rms_norm": lambda: torch.rms_norm(a, a.shape[-1:], b, 1e-6),
        "group_norm": lambda: torch.group_norm(a, groups, b, c),
        "weight_norm": lambda: torch._weight_norm(a, b, axis),
        "attention": lambda: functional.scaled_dot_product_attention(a, b, c, d),
        "causal_attention": lambda: functional.scaled_dot_product_attention(
            a, b, c, is_causal=True
        ),
        "conv": lambda: spatial(a, b, c, stride, padding, dilation, groups),
        "conv_transpose": lambda: spatial(a, b, c, stride, padding, 0, groups, dilation),
        "max_pool": lambda: spatial(a, kernel, stride, padding),
        "avg_pool": lambda: spatial(a, kernel, stride, padding, False, False),
        "adaptive_max_pool": lambda: spatial(a, kernel),
        "adaptive_avg_pool": lambda: spatial(a, kernel),
    }
    if op in calls:
        return calls[op]
    function = getattr(torch, op, None) or getattr(functional, op)
    arguments = [*x, number] if "number" in settings else x
    return lambda: function(*arguments)


def scatters(settings: Settings, base: Any, indices: Any, updates: Call) -> list[Call]:
    """PyTorch's ways to reduce at indices, which may name whole rows."""
    axis, reduce = int(settings.get("axis", 0)), settings.get("reduce", "sum")
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    keep = settings.get("self") != "0"
    each = indices[:, None].expand(-1, base.size(1)) if indices.dim() < base.dim() else indices
    ways: list[Call] = [lambda: base.scatter_reduce(axis, each, updates(), name, include_self=keep)]
    if indices.dim() == 1 and reduce != "sum":
        ways.append(lambda: base.index_reduce(axis, indices, updates(), name, include_self=keep))
    elif indices.dim() == 1 and keep:
        ways.append(lambda: base.index_add(axis, indices, updates()))
    return ways


def searches(op: str, x: list[Any]) -> list[Call]:
    """The op in PyTorch and in NumPy."""
    arrays = [tensor.cpu().numpy() for tensor in x]
    in_torch, in_numpy = getattr(torch, op, None), getattr(numpy, op)
    ways: list[Call]
    if in_torch is None:  # unique_all
        ways = [
            lambda: x[0].unique(return_inverse=True, return_counts=True)[1],
            lambda: torch.from_numpy(in_numpy(*arrays).inverse_indices),
        ]
    else:
        ways = [lambda: in_torch(*x), lambda: torch.from_numpy(in_numpy(*arrays))]
    suits_numpy = x[0].is_cpu and (in_torch is None or x[0].dim() == 1)
    return ways if suits_numpy else ways[:1]


def alternatives(op: str, settings: Settings, x: list[Any]) -> list[Call]:
    """The calls among which a user could choose."""
    if op in ("index_reduce", "scatter_reduce"):
        return scatters(settings, x[0], x[1], lambda: x[2])
    if op == "aggregate":
        return scatters(settings, x[0], x[3], lambda: x[1].index_select(0, x[2]))
    if op in ("bincount", "searchsorted", "unique", "unique_all"):
        return searches(op, x)
    call = bind(op, settings, x)
    if "autocast" in settings:
        return [torch.autocast(x[0].device.type, getattr(torch, settings["autocast"]))(call)]
    return [call]


def in_order(x: Any, axes: list[int]) -> Any:
    """The same values, with the axes in this order in memory."""
    inverse = [axes.index(axis) for axis in range(x.dim())]
    return x.permute(axes).clone(memory_format=torch.contiguous_format).permute(inverse)


def operand(text: str, values: Any, settings: Settings) -> Any:
    tags = {tag.rstrip("0123456789"): tag for tag in text.split(":")[1:]}
    dtype = "int64" if "index" in tags else "bool" if "bool" in tags else settings.get("dtype")
    x = values.to(getattr(torch, dtype or "float32"))
    if "order" in tags:
        x = in_order(x, [int(digit) for digit in tags["order"].removeprefix("order")])
    elif "step" in tags:
        x = torch.stack([x, x], -1)[..., 0]
    elif "part" in tags:
        x = torch.cat([x, x, x], -1)[..., : x.size(-1)]
    elif "sorted" in tags:
        x = x.sort().values
    elif "shuffled" in tags:
        x = x.argsort(stable=True)
    # A convolution's weight too, which would otherwise be reordered at every step.
    if settings.get("layout") == "last" and x.dim() > 2:
        x = in_order(x, [0, *range(2, x.dim()), 1])
    is_constant = "const" in tags or settings.get("pass") == "forward"
    return x.detach().requires_grad_(x.is_floating_point() and not is_constant)


def operands_of(settings: Settings, inputs: list[Any]) -> list[Any]:
    texts = settings["operands"].split(";")
    return [operand(text, values, settings) for text, values in zip(texts, inputs)]


def step_of(call: Call, operands: list[Any], seed: Any) -> Step:
    first = call()
    if not first.requires_grad:
        return lambda: [call()]
    variables = tuple(x for x in operands if x.requires_grad)
    # Laid out like the result, which is the fastest for the backward pass.
    seed = torch.empty_like(first).copy_(seed)

    def step() -> list[Any]:
        y = call()
        return [*torch.autograd.grad(y, variables, seed), y]

    return step


class SweepServer(SettledServer):
    def __init__(self) -> None:
        super().__init__(sweep=self.prepare)
        self.overheads = {grad: self.seconds_per_empty_step(grad) for grad in (False, True)}

    def seconds_per_empty_step(self, grad: bool) -> float:
        """What Python adds to a step. It errs high, as libtorch's own cost of an op is in it."""
        x = torch.ones(1, requires_grad=grad)
        step = step_of(bind("neg", {}, [x]), [x], torch.ones(1))
        return min(Server.seconds_of(self, step, 100) for _ in range(10)) / 100

    def prepare(self, settings: Settings, inputs: list[Any]) -> Workload:
        x = operands_of(settings, inputs)
        steps = [step_of(call, x, inputs[-1]) for call in alternatives(settings["op"], settings, x)]
        return Workload(min(steps, key=self.least_seconds) if len(steps) > 1 else steps[0])

    def least_seconds(self, step: Step) -> float:
        return min(Server.seconds_of(self, step, 1) for _ in range(5))

    def seconds_of(self, step: Step, steps: int) -> float:
        overhead = steps * self.overheads[len(step()) > 1]
        seconds = super().seconds_of(step, steps)
        if seconds <= overhead:
            raise ValueError("this case is too small to time through Python")
        return seconds - overhead


class CudaSweepServer(SweepServer):
    """It has the two modes of torch_peer.cpp."""

    def from_numpy(self, array: Any) -> Any:
        return torch.from_numpy(array).cuda()

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        is_strict = settings.get("mode") == "strict"
        torch.use_deterministic_algorithms(is_strict, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        torch.backends.cudnn.deterministic = is_strict
        torch.backends.cudnn.allow_tf32 = not is_strict
        torch.backends.cudnn.benchmark = True

    def seconds_of(self, step: Step, steps: int) -> float:
        """Python's overhead overlaps the GPU's work, and so cannot be taken off."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(steps):
            step()
        stop.record()
        torch.cuda.synchronize()
        return float(start.elapsed_time(stop)) / 1000

    def least_seconds(self, step: Step) -> float:
        return min(self.seconds_of(step, 1) for _ in range(5))


if __name__ == "__main__":
    is_cuda = sys.argv[1:] == ["cuda"]
    if is_cuda:
        warnings.simplefilter("once")
    (CudaSweepServer if is_cuda else SweepServer)().serve(f"PyTorch {torch.__version__}")

"""Prints samples.inc: files as NumPy, safetensors and PyTorch write them, as C++ strings.

    python tests/io/samples.py > tests/io/samples.inc

The tests carry the bytes with them, so they need neither Python nor the source tree.
"""

import io
import zipfile
from collections.abc import Iterator
from unittest import mock

import ml_dtypes
import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import nn

COUNTING = np.arange(6).reshape(2, 3)
NPY_TYPES = "b1 u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 c8 c16".split()
TORCH_TYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64
                 float16 bfloat16 float32 float64 complex64""".split()

MINIFLOATS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F4": ml_dtypes.float4_e2m1fn,
}


def pattern(kind: str) -> np.ndarray:
    """0 to 5, less 2 if the type has a sign, and plus 0.5i if it is complex."""
    return COUNTING - (2 if kind in "ifc" else 0) + (0.5j if kind == "c" else 0)


def npy(array: np.ndarray, version: tuple[int, int] | None = None) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def archives() -> Iterator[tuple[str, bytes]]:
    arrays = {"größe/w": pattern("f").astype("f4"), "f": np.asfortranarray(COUNTING + 1, ">f4")}
    for name, save in [("stored", np.savez), ("deflated", np.savez_compressed)]:
        save(file := io.BytesIO(), np.array(2.5), **arrays)
        yield f"{name}.npz", file.getvalue()

    # With no room for 32-bit fields, zipfile writes every zip64 record.
    with mock.patch("zipfile.ZIP64_LIMIT", 0):
        np.savez(file := io.BytesIO(), np.array(2.5), **arrays)
    yield "zip64.npz", file.getvalue()

    x = npy(np.array(2.5))
    for name, method, members in [
        ("finder.npz", zipfile.ZIP_STORED, {"a/": b"", "a/x.npy": x, "__MACOSX/a/._x.npy": b"?"}),
        ("notes.npz", zipfile.ZIP_STORED, {"notes.txt": b"not an array"}),
        ("twice.npz", zipfile.ZIP_STORED, {"x.npy": x, "x": x}),
        ("bzip2.npz", zipfile.ZIP_BZIP2, {"x.npy": x}),
        ("pickle.pt", zipfile.ZIP_STORED, {"model/data.pkl": b"."}),
    ]:
        with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
            for member, data in members.items():
                archive.writestr(zipfile.ZipInfo(member), data, method)
        yield name, file.getvalue()

    # The value of every code.
    tables = {}
    for name, dtype in MINIFLOATS.items():
        codes = np.arange(16 if name == "F4" else 256, dtype="u1")
        tables[name] = codes.view(dtype).astype("f4")
    np.savez_compressed(file := io.BytesIO(), **tables)
    yield "minifloats.npz", file.getvalue()


def training_run() -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """A network's state before and after three steps of AdamW, with its data and last output."""
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), stride=2, padding=1, groups=2, bias=False),
        nn.BatchNorm2d(4, momentum=0.3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8, 3),
        nn.LayerNorm(3),
    )
    x, y = torch.randn(4, 2, 2, 3), torch.tensor([0, 2, 1, 2])
    yield "before", {name: value.clone() for name, value in net.state_dict().items()}
    adam = torch.optim.AdamW(net.parameters(), lr=0.05, weight_decay=0.1)
    for _ in range(3):
        adam.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        adam.step()
    yield "after", net.state_dict()
    yield "data", {"x": x, "y": y, "output": net.eval()(x).detach()}


def samples() -> Iterator[tuple[str, bytes]]:
    for name in NPY_TYPES:
        yield f"{name}.npy", npy(pattern(name[0]).astype(name))
    yield "big_i2.npy", npy(pattern("i").astype(">i2"))
    yield "big_c16.npy", npy(pattern("c").astype(">c16"))
    yield "big_fortran.npy", npy(np.asfortranarray(COUNTING + 1, ">f4"))
    yield "fortran_3d.npy", npy(np.asfortranarray(np.arange(24, dtype="u1").reshape(2, 3, 4)))
    yield "version_2.npy", npy(pattern("f").astype("f4"), (2, 0))
    yield "version_3.npy", npy(pattern("f").astype("f4"), (3, 0))
    yield "scalar.npy", npy(np.array(2.5))
    yield "vector.npy", npy(np.array([1.0, 2.0]))
    yield "empty.npy", npy(np.zeros((0, 3)))
    yield "records.npy", npy(np.zeros(1, [("a", "u1")]))
    yield "text.npy", npy(np.array(["a"]))

    tensors = {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    for name in TORCH_TYPES:
        kind = "f" if name == "bfloat16" else name[0]
        tensors[name] = torch.tensor(pattern(kind)).to(getattr(torch, name))
    yield "types.safetensors", safetensors.torch.save(tensors, {"größe": 'a "b"\n'})
    yield "none.safetensors", safetensors.torch.save({})
    yield "float8.safetensors", safetensors.torch.save({"w": torch.ones(2).to(torch.float8_e5m2)})
    for name, state in training_run():
        yield f"net_{name}.safetensors", safetensors.torch.save(state)
    yield from archives()


def lines_of(data: bytes) -> Iterator[str]:
    line = ""
    for byte in data:
        char = chr(byte)
        line += "\\" + char if char in '"\\?' else char if 32 <= byte < 127 else f"\\{byte:03o}"
        if len(line) > 90:
            yield line
            line = ""
    if line:
        yield line


print(f"// Written by samples.py with NumPy {np.__version__}, ", end="")
print(f"safetensors {safetensors.__version__} and PyTorch {torch.__version__}.")
for name, data in samples():
    print(f'{{"{name}",\n' + "\n".join(f' "{line}"' for line in lines_of(data)) + "sv},")

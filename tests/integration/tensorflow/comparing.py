"""Results as JSON, and how two are compared."""

import math

import numpy as np

# Relative and absolute, by dtype. Everything else must be equal.
TOLERANCES = {"float16": (4e-3, 2e-3), "bfloat16": (3e-2, 2e-2), "float32": (1e-4, 1e-5), "float64": (1e-10, 1e-12)}


def as_json(value):
    if isinstance(value, bytes):
        return value.decode()
    array = np.asarray(value)
    flat = array.ravel().view(array.real.dtype) if array.dtype.kind == "c" else array.ravel()
    short = "float" in flat.dtype.name and flat.itemsize < 8
    values = [float(f"{each:.8g}") for each in flat.astype(float)] if short else flat.tolist()
    return {"dtype": array.dtype.name, "shape": array.shape, "values": values}


def differences(want, got, where="", dtype="float32"):
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        for key in want:
            yield from differences(want[key], got[key], f"{where}.{key}", want.get("dtype", dtype))
    elif isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        for index, pair in enumerate(zip(want, got, strict=True)):
            yield from differences(*pair, f"{where}[{index}]", dtype)
    elif isinstance(want, float) and isinstance(got, float):
        relative, absolute = TOLERANCES.get(dtype, TOLERANCES["float32"])
        if not math.isclose(want, got, rel_tol=relative, abs_tol=absolute):
            yield f"{where} is {got}, not {want}"
    elif want != got:
        yield f"{where} is {got!r:.300}, not {want!r:.300}"

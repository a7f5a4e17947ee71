"""A model of a tensor core for Triton's interpreter, whose own `dot` sums in whatever order BLAS likes."""

import numpy as np
from triton.runtime import interpreter


def model_tensor_cores(monkeypatch, step=lambda a, b: 16):
    """`step` products at a time join the accumulator, with one rounding. On a GPU this changes nothing."""

    def create_dot(self, a, b, acc, *options):
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), acc.data
        size = step(left, right)
        for k in range(0, len(right), size):
            total = (total + left[:, k : k + size] @ right[k : k + size]).astype(np.float32)
        return interpreter.TensorHandle(total, acc.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)

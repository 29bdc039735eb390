"""Double precision, where single would do."""

from speedgap.diagnosis.causes._precision import Precision

CAUSE = Precision(
    "float64",
    ("float64",),
    {
        "float64": "float32",
        "double": "float",
        "DoubleTensor": "FloatTensor",
        "torch.DoubleTensor": "torch.FloatTensor",
    },
    ("cpu", "cuda"),
    "That moves twice the bytes, at half the arithmetic rate or less.",
).cause("Keep the model in float32, and convert NumPy's arrays with `.float()`, unless you need the digits.")

"""Half precision on a processor that has no fast kernels for it."""

from speedgap.diagnosis.causes._precision import Precision

CAUSE = Precision(
    "half-on-cpu",
    ("float16", "bfloat16"),
    {
        **dict.fromkeys(("float16", "bfloat16", "mixed_float16", "mixed_bfloat16"), "float32"),
        "half": "float",
        "HalfTensor": "FloatTensor",
    },
    ("cpu",),
    "This processor has no fast kernels for that.",
).cause('Choose by device: `dtype = torch.float16 if device.type == "cuda" else torch.float32`.')

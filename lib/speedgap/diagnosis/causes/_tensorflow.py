"""What tells TensorFlow's Python overhead from its kernels."""

import re

from speedgap.diagnosis.evidence import COMPILING
from speedgap.diagnosis.records import Sample


def is_overhead(sample: Sample) -> bool:
    """Kernels run under a generated wrapper or `quick_execute`; the library's other frames are Python."""
    ours = any(frame.startswith(("tensorflow", "keras", "tf_keras")) for frame in sample.inside)
    in_kernel = re.search(r"\.gen_\w+:|:quick_execute", "".join(sample.inside[-1:]))
    return ours and not in_kernel and not sample.within(*COMPILING)

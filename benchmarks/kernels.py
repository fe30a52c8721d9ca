"""Compile for an H100 every Triton kernel that the full-size encoders launch, and print the resources of each.

No GPU is needed. The command exits with status 1 if a kernel does not compile, needs more shared memory than an H100
has, or is a matrix multiplication that does not use the tensor cores.

Usage: python -m benchmarks.kernels [--few]
With `--few`, it compiles only one variant of each kernel.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from torch.nn import functional
from triton.backends.compiler import GPUTarget

from audiotok.models.networks.kernels.attention import attend
from audiotok.models.networks.kernels.depthwise import FusedDepthwise
from audiotok.models.networks.kernels.matmul import SplitConv
from audiotok.models.networks.kernels.quantizer import quantize
from audiotok.models.networks.kernels.span_attention import ENCODER_TILE_QUERIES, MIN_TILE, attend_spans
from audiotok.models.networks.weights import Weights

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
MAX_SHARED_BYTES = 227 << 10
FAKE_H100_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda _device: 0,
)


def launch_each_kernel_once() -> None:
    conv = SplitConv(torch.ones(128, 64, 3))
    conv(torch.ones(9, 64), before=functional.elu, add=[torch.ones(7, 128)])

    depthwise = FusedDepthwise(torch.ones(48), torch.ones(7, 48), torch.ones(48), 3, torch.ones(48))
    depthwise(torch.ones(9, 48))

    qkv = torch.ones(4, 3, 8, 64)
    rope = torch.ones(4, 64)
    spans = torch.ones(1, 3, dtype=torch.int32)
    attend(qkv, past_qkv=qkv[:0], cos=rope, sin=rope, spans=spans, window=250, max_chunk_steps=64)

    for tile_queries in (MIN_TILE, ENCODER_TILE_QUERIES):
        attend_spans(torch.ones(1, 128), torch.ones(4, 256), torch.ones(1, 5, dtype=torch.int32), 2, 1.0, tile_queries)

    quantize(torch.ones(2, 256), torch.ones(1, 2048, 256), torch.ones(1, 2048))


def launch_all_models() -> None:
    """Run the three codecs, Whisper and RoBERTa at full width, each on one tiny input."""
    import transformers

    from audiotok.models.networks.roberta import Roberta
    from audiotok.models.networks.whisper_fused import FusedWhisper
    from benchmarks.gpu import seeded_codecs, weight_readers

    with tempfile.TemporaryDirectory() as scratch:
        for codec in seeded_codecs(Path(scratch), narrow=False):
            encoder = codec.build_encoder(Weights(codec.name, codec.weight_readers, "cpu", fused=True))
            pack = list(encoder.cut([np.zeros(100, np.float32)]))
            encoder.run(pack, {})

    sizes = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51_866}  # the sizes of Whisper large-v3
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 20, f"{side}_ffn_dim": 5120}
    reference = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    weights = Weights("Whisper", weight_readers(reference.state_dict()), "cpu", fused=True)
    whisper = FusedWhisper(weights, reference.config)
    kv_cache = whisper.encode(torch.ones(3000, 128), frames=100)
    whisper.step([kv_cache], tokens=[0])

    reference = transformers.RobertaModel(transformers.RobertaConfig(num_hidden_layers=1))
    roberta = Roberta(reference.state_dict(), reference.config, fused=True)
    roberta(ids=torch.ones(1, 3, dtype=torch.long), mask=torch.ones(1, 3, dtype=torch.long))


def check_kernel(kernel: Any, constants: list[Any]) -> bool:
    """Print a compiled kernel's resources. Return True if it fits in shared memory and any matmul uses tensor cores."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    registers, spilled_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    shared_bytes = kernel.metadata.shared
    uses_tensor_cores = "mma" in kernel.asm["ptx"]
    print(
        f"{kernel.name} {constants}: {registers} registers, {spilled_bytes} bytes spilled, "
        f"{shared_bytes >> 10} KiB shared, {'on' if uses_tensor_cores else 'without'} the tensor cores"
    )
    has_matmul = kernel.name != "_depthwise"
    return (uses_tensor_cores or not has_matmul) and shared_bytes <= MAX_SHARED_BYTES


def main() -> None:
    original_run = triton.JITFunction.run
    passed: dict[str, bool] = {}  # by the kernel's hash

    def compile_only(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        """Replace a launch: compile the kernel for the launch's own arguments, and do not run it."""
        kernel = original_run(function, *arguments, warmup=True, **options)
        if kernel.hash not in passed:
            constants = [value for value, param in zip(arguments, function.params, strict=True) if param.is_constexpr]
            passed[kernel.hash] = check_kernel(kernel, constants)

    triton.runtime.driver.set_active(FAKE_H100_DRIVER)
    triton.JITFunction.run = compile_only
    with torch.no_grad():
        if "--few" in sys.argv:
            launch_each_kernel_once()
        else:
            launch_all_models()
    print(f"{len(passed)} kernels built for sm_90.")
    sys.exit(0 if all(passed.values()) else 1)


if __name__ == "__main__":
    main()

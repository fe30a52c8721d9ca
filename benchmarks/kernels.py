"""Build every kernel that the full-size encoders launch, for an H100, with no card. Says what each takes of it.

Usage: python -m benchmarks.kernels [--few]
It exits with 1 if a kernel does not build, needs more shared memory than the card has, or is a product and misses the
tensor cores.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from torch.nn import functional
from triton.backends.compiler import GPUTarget

from audiotok.models.networks.kernels.attention import attend
from audiotok.models.networks.kernels.depthwise import FusedDepthwise
from audiotok.models.networks.kernels.matmul import SplitConv
from audiotok.models.networks.kernels.quantizer import quantize
from audiotok.models.networks.weights import Weights

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
SHARED_BYTES = 227 << 10
CARD = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0, get_current_stream=lambda _: 0
)


def launch_few():
    SplitConv(torch.ones(128, 64, 3))(torch.ones(9, 64), before=functional.elu, add=[torch.ones(7, 128)])
    FusedDepthwise(torch.ones(48), torch.ones(7, 48), torch.ones(48), 3, torch.ones(48))(torch.ones(9, 48))
    qkv, turns = torch.ones(4, 3, 8, 64), torch.ones(4, 64)
    attend(qkv, qkv[:0], turns, turns, torch.ones(1, 3, dtype=torch.int32), 250, 64)
    quantize(torch.ones(2, 256), torch.ones(1, 2048, 256), torch.ones(1, 2048))


def launch_all():
    import transformers

    from audiotok.models.networks.roberta import Roberta
    from audiotok.models.networks.whisper import Whisper
    from benchmarks.gpu import seeded_models

    with tempfile.TemporaryDirectory() as scratch:
        for model in seeded_models(Path(scratch), narrow=False):
            encoder = model.build(Weights(model.name, model.readers, "cpu", fused=True))
            encoder.run(list(encoder.cut([np.zeros(100, np.float32)])), {})
    sizes = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51_866}  # those of large-v3
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 20, f"{side}_ffn_dim": 5120}
    plain = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    readers = {name: it.numpy for name, it in plain.state_dict().items()}
    whisper = Whisper(Weights("Whisper", readers, "cpu", fused=True), plain.config)
    whisper.step([whisper.encode(torch.ones(3000, 128), 100)], [0])
    roberta = transformers.RobertaModel(transformers.RobertaConfig(num_hidden_layers=1))
    Roberta(roberta.state_dict(), roberta.config, fused=True)(*torch.ones(2, 1, 3, dtype=torch.long))


def describe(kernel, constants):
    """Whether it is sound."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    has_mma, shared = "mma" in kernel.asm["ptx"], kernel.metadata.shared
    print(
        f"{kernel.name} {constants}: {registers} registers, {spilled} bytes spilled, {shared >> 10} KiB shared, "
        + ("on the tensor cores" if has_mma else "without the tensor cores")
    )
    return (has_mma or kernel.name == "_depthwise") and shared <= SHARED_BYTES


def main():
    run, sound = triton.JITFunction.run, {}

    def build(function, *arguments, warmup, **options):
        """In place of a launch, with the very arguments that one would have."""
        kernel = run(function, *arguments, warmup=True, **options)
        if kernel.hash not in sound:
            constants = [it for it, known in zip(arguments, function.params, strict=True) if known.is_constexpr]
            sound[kernel.hash] = describe(kernel, constants)

    triton.runtime.driver.set_active(CARD)
    triton.JITFunction.run = build
    with torch.no_grad():
        launch_few() if "--few" in sys.argv else launch_all()
    print(f"{len(sound)} kernels built for sm_90.")
    sys.exit(not all(sound.values()))


if __name__ == "__main__":
    main()

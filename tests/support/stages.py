"""These stages misbehave on purpose, or tell where they ran. Workers import them from here."""

import hashlib
import os
import signal
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from audiotok.audio import references
from audiotok.runtime.workers import pool
from audiotok.stages.base import ClipStage, Stage, StageSettings
from audiotok.steps.probe.probe_stages import Probe


class FragileProbe(Probe):
    """Its decoder crashes on a file named crash, hangs on one named hang, and is killed on one named kill."""

    hang_seconds = 1

    def load(self, device):
        decode = references.decode_file

        def fragile(file, max_seconds):
            path = file.name
            while Path(path).stem == "hang":
                pass
            if number := {"crash": signal.SIGSEGV, "kill": signal.SIGKILL}.get(Path(path).stem):
                os.kill(os.getpid(), number)
            return decode(file, max_seconds)

        references.decode_file = fragile


class Witness(Stage):
    kind = "witness"
    revision = 1
    reads = ("caption",)
    has_model = True
    schema = pa.schema(
        dict.fromkeys(("device", "visible"), pa.string()) | dict.fromkeys(("pid", "loads", "threads"), pa.int64())
    )
    loads = 0

    def load(self, device):
        self.device = device
        Witness.loads += 1

    def process(self, batch):
        visible, threads = os.environ.get("CUDA_VISIBLE_DEVICES"), self.threads()
        for _ in batch:
            yield {
                "device": self.device,
                "pid": os.getpid(),
                "loads": self.loads,
                "threads": threads,
                "visible": visible,
            }

    def threads(self):
        import torch

        return torch.get_num_threads()


class CpuWitness(Witness):
    kind = "cpu_witness"
    has_model = False

    def threads(self):
        return None


class Slow(ClipStage):
    kind = "slow"
    revision = 1
    schema = pa.schema({"blocks": pa.int64()})

    def __init__(self, part):
        self.part = part

    def identity(self):
        return {"part": self.part}

    def resample(self, blocks):
        return (time.sleep(0.2 * (self.part == "decoding")) or block for block in blocks)

    def process_clip(self, blocks):
        time.sleep(0.2 * (self.part == "model"))
        return {"blocks": len(list(blocks))}


class Listener(ClipStage):
    """This stage tells what sound it was given, and whether its own process decoded any."""

    kind = "listener"
    revision = 1
    rate_hz = 24_000
    has_model = True
    schema = pa.schema({"sound": pa.string(), "decoded_here": pa.bool_()})
    decoded_here = False

    def load(self, device):
        super().load(device)
        decode = references.decode_file
        references.decode_file = lambda *given: setattr(self, "decoded_here", True) or decode(*given)

    def process_clip(self, blocks):
        return {"sound": hashlib.md5(np.concatenate(list(blocks))).hexdigest(), "decoded_here": self.decoded_here}


class ListenerSettings(StageSettings):
    def build(self, pins):
        return [Listener()]


class Stumbling(Witness):
    kind = "stumbling"

    def process(self, batch):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def one_of_two_gpus(_device, _report):
    return ["no kernel image", None]


def one_gpu(_device, _report):
    return [None]


def pretend_one_gpu():
    pool.check_gpus = one_gpu


def two_gpus(_device, _report):
    return [None, None]

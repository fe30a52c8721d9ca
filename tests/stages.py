"""Stages that misbehave on purpose, or tell where they ran. Workers import them from here."""

import os
import signal
from pathlib import Path

import pyarrow as pa

from audiotok.audio import references
from audiotok.stages.base import Stage
from audiotok.stages.probe import Probe


class FragileProbe(Probe):
    """Its decoder crashes on a file named crash, hangs on one named hang, and is killed on one named kill."""

    hang_seconds = 1

    def load(self, device):
        decode = references.decode

        def fragile(path, max_seconds):
            while Path(path).stem == "hang":
                pass
            if number := {"crash": signal.SIGSEGV, "kill": signal.SIGKILL}.get(Path(path).stem):
                os.kill(os.getpid(), number)
            return decode(path, max_seconds)

        references.decode = fragile


class Witness(Stage):
    name = "witness"
    revision = 1
    reads = "caption"
    has_model = True
    schema = pa.schema({"device": pa.string(), "pid": pa.int64(), "loads": pa.int64(), "threads": pa.int64()})
    loads = 0

    def load(self, device):
        self.device = device
        Witness.loads += 1

    def process(self, batch):
        import torch

        for _ in batch:
            yield {"device": self.device, "pid": os.getpid(), "loads": self.loads, "threads": torch.get_num_threads()}


def two_gpus(_device, _report):
    return 2

"""A checkpoint's tensors by name, read strictly and without running any code from the file."""

import torch
from safetensors import SafetensorError, safe_open

from audiotok.checkpoints import Checkpoint
from audiotok.errors import AudiotokError


class Weights:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.device = torch.device(device)
        self._model = checkpoint.model
        folder = checkpoint.folder()
        try:
            opened = [safe_open(folder / name, "pt") for name in checkpoint.file_names if name.endswith(".safetensors")]
        except SafetensorError as error:
            raise AudiotokError(f"The weights of {self._model} are damaged ({error}). Fetch them again.") from error
        self._files = {name: file for file in opened for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._files:
            raise AudiotokError(f"The safetensors of {self._model} have no tensor {name}.")
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor.to(self.device, torch.float32, copy=True)

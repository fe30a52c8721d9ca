# The public interface. `lazy_loader` reads this file when audiotok is imported, and so do type checkers.

from .audio.decode import read_audio as read_audio
from .errors import AudiotokError as AudiotokError
from .errors import BadInput as BadInput
from .flows.local import run as run
from .models.codecs import load_codec as load_codec
from .models.embedders import load_embedder as load_embedder
from .models.inspection import read_tensor as read_tensor
from .outputs.dataset.dataset import open_dataset as open_dataset
from .outputs.dataset.loader import collate as collate
from .outputs.exports.dpo_reader import open_pairs as open_pairs
from .outputs.exports.lm.ids_to_audio import decode_ids as decode_ids
from .pipeline.plan import plan as plan
from .recipe.filters import register_filter as register_filter
from .stages.mel import mel_image as mel_image
from .stages.registry import register_stage as register_stage

__version__: str

"""Find a Whisper model, and learn what a run needs to know about it before the model is loaded.

A language's *code* is Whisper's own, such as "en". A *generation config* is the model's config.json and
generation_config.json, merged into one dict.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial

from langcodes import Language
from langcodes.tag_parser import LanguageTagError

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint, ModelConfig, ModelPins, find_checkpoint
from audiotok.models.speech.whisper_config import alignment_heads, read_generation_config
from audiotok.models.speech.whisper_vocabulary import LANGUAGE_POSITION, WhisperVocabulary

SPELLINGS_FILE = "normalizer.json"  # Whisper's table of English spelling variants
RUNTIME_BYTES = 700 << 20  # the memory that a worker needs in addition to the model
# These are the standard codes of the languages for which Whisper has another.
_WHISPER_CODE_BY_STANDARD_CODE = {"fil": "tl", "jv": "jw", "nb": "no"}


@dataclass(frozen=True)
class WhisperTraits:
    """The facts about one Whisper model that are slow to find out. The store remembers them between runs."""

    code_by_name: dict[str, str]  # The keys are the code and the English names of each language that it knows.
    trained_language: str | None  # the code of the one language that it was fine-tuned for, if there is one
    has_alignment_heads: bool  # Its config says which attention heads follow the speech, so word times are reliable.

    def code_of(self, language: str) -> str | None:
        """Return the code for a name or a tag such as "English", "en_US" or "eng", or None if the model lacks it."""
        language = language.strip().lower()
        if language in self.code_by_name:
            return self.code_by_name[language]
        with suppress(LanguageTagError):
            tag = Language.get(language)
            for standard_code in (tag.language, tag.prefer_macrolanguage().language):
                code = _WHISPER_CODE_BY_STANDARD_CODE.get(standard_code or "", standard_code)
                if code in self.code_by_name:
                    return code
        return None

    def default_language(self, model: str, requested: str | None) -> str | None:
        """Return the code for clips that have no language of their own, or None if theirs is to be detected.

        Raise AudiotokError if the model does not know the `requested` language.
        """
        if not requested:
            return self.trained_language
        code = self.code_of(requested)
        if code is None:
            known_codes = ", ".join(sorted(set(self.code_by_name.values())))
            raise AudiotokError(f"{model} does not know the language '{requested}' (it has: {known_codes}).")
        return code


def find_whisper(pins: ModelPins, model: str, revision: str | None) -> tuple[Checkpoint, WhisperTraits]:
    """Return a Whisper model's checkpoint and traits. `pins` remembers both, so that a later run opens no file."""
    find = partial(find_checkpoint, check=_check_is_whisper, more=("generation_config.json", SPELLINGS_FILE))
    checkpoint = pins.find("transcribe", model, revision, find)
    traits = pins.remember(f"whisper-traits-{checkpoint.digest}", lambda: asdict(read_traits(checkpoint)))
    return checkpoint, WhisperTraits(**traits)


def _check_is_whisper(model: str, config: ModelConfig) -> None:
    """Raise AudiotokError unless `config`, which is the model's config.json, describes a Whisper model."""
    if config.get("model_type") != "whisper":
        raise AudiotokError(
            f"{model} is not Whisper in transformers' format (its model_type is {config.get('model_type')}). "
            "Name one such as openai/whisper-large-v3-turbo."
        )


def read_traits(checkpoint: Checkpoint) -> WhisperTraits:
    """Read a model's traits from its tokenizer and its config files."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    token_by_language = WhisperVocabulary(checkpoint).token_by_language
    code_by_name = {code: code for code in token_by_language}
    code_by_name |= {name: code for name, code in TO_LANGUAGE_CODE.items() if code in token_by_language}

    trained_language = _forced_language(checkpoint.read_json("generation_config.json"), code_by_name, token_by_language)
    if not trained_language:
        # Older fine-tuned models say it in config.json. OpenAI's own models have English there, and do not mean it.
        older_setting = _forced_language(checkpoint.config, code_by_name, token_by_language)
        trained_language = None if older_setting == "en" else older_setting
    return WhisperTraits(code_by_name, trained_language, bool(alignment_heads(read_generation_config(checkpoint))))


def _forced_language(
    config: ModelConfig, code_by_name: dict[str, str], token_by_language: dict[str, int]
) -> str | None:
    """Return the code of the language that a config file puts in every prompt, if it has one."""
    if isinstance(config.get("language"), str):  # a name, a code, or a token such as <|hi|>
        return code_by_name.get(config["language"].lower().strip("<|>"))
    forced_token = dict(config.get("forced_decoder_ids") or []).get(LANGUAGE_POSITION)
    return next((code for code, token in token_by_language.items() if token == forced_token), None)


def estimate_memory_bytes(config: ModelConfig) -> int:
    """Estimate the memory that one worker needs to run a Whisper model in float32."""
    width: int = config.get("d_model", 0)
    encoder_layers: int = config.get("encoder_layers", 0)
    decoder_layers: int = config.get("decoder_layers", 0)

    # Each of these is a count of floats, which take 4 bytes each. An encoder layer has 4 * width² weights for attention
    # and 8 * width² for its feed-forward block. A decoder layer has 4 * width² more, for cross-attention.
    layer_weights = width**2 * (12 * encoder_layers + 16 * decoder_layers)
    token_embeddings = width * 104_000  # two copies of the vocabulary
    kv_caches = width * 31_000 * decoder_layers  # keys and values for the eight clips that are decoded together
    return 4 * (layer_weights + token_embeddings + kv_caches) + RUNTIME_BYTES

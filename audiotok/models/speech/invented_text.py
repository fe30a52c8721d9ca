"""Recognise the text that Whisper invents for a sound that is not speech, such as "Thank you." for a sneeze.

The voice activity detector (VAD) has already accepted such a sound as speech. But the VAD is unsure of it, and so is
Whisper, both of the language and of the words. Real speech in a heavy accent leaves only Whisper unsure.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.vad import SPEECH_PROB, SURE_SPEECH_PROB

# Whisper learned these from the ends of videos, where they stand in the subtitles over music or noise.
_STOCK_PHRASES = frozenset(
    {
        *("you", "thank you", "thanks", "thank you very much", "bye", "bye bye", "the end"),
        *("thanks for watching", "thank you for watching", "please subscribe", "see you next time"),
    }
)
MIN_LANGUAGE_PROB = 0.5
MIN_TOKEN_PROB = 0.5  # as a geometric mean
MIN_SURE_FRACTION = 0.6  # of the frames that the VAD takes for speech
MIN_SURE_FRAMES = 25  # Audio in which the VAD is sure of this many frames has speech, whatever their fraction.


def is_stock_phrase(text: str) -> bool:
    """Return True if the text is only one of the phrases that Whisper most often invents."""
    letters_and_spaces = "".join(char if char.isalnum() else " " for char in text.lower())
    return " ".join(letters_and_spaces.split()) in _STOCK_PHRASES


def is_invented(
    text: str, language_prob: float, token_probs: Sequence[float], speech_probs: NDArray[np.float32]
) -> bool:
    """Return True if Whisper's text for some audio is probably not spoken in it. `speech_probs` has each VAD frame."""
    if language_prob >= MIN_LANGUAGE_PROB or np.exp(np.log(token_probs).mean()) >= MIN_TOKEN_PROB:
        return False
    sure_frames = int((speech_probs >= SURE_SPEECH_PROB).sum())
    speech_frames = int((speech_probs >= SPEECH_PROB).sum())
    vad_is_unsure = sure_frames < min(MIN_SURE_FRACTION * speech_frames, MIN_SURE_FRAMES)
    return vad_is_unsure or is_stock_phrase(text)

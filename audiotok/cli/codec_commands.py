"""The commands that use a codec without a recipe: `encode`, `decode` and `inspect`.

A codec is a model that turns audio into discrete tokens, and usually back. Its geometry is its sample rate, its frame
rate, and the number and sizes of its codebooks.

A store is the folder in which runs keep their results. An export is a copy of a dataset in a trainer's format: `dpo`
holds preference pairs, and `lm` holds sequences of token ids for a language model. A command's docstring is its help
text.
"""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from audiotok.cli.store_commands import VersionNumber
from audiotok.errors import AudiotokError, BadInput

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a folder, a file, or dmel.")]
RevisionOption = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]


def encode(
    model: ModelArgument,
    audio: Annotated[list[str], typer.Argument(metavar="AUDIO...", help="The files to encode.")],
    codebooks: Annotated[int | None, typer.Option(help="How many codebooks to keep. [default: all]")] = None,
    to: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write STEM.npy files instead.")] = None,
    revision: RevisionOption = None,
    frontend: Annotated[str | None, typer.Option(help="For an ONNX tokenizer: whisper or htk.")] = None,
    codebook_size: Annotated[int | None, typer.Option(help="For an ONNX tokenizer: its vocabulary size.")] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Print the tokens of a few audio files, [frames, codebooks], as one JSON object for each file."""
    from audiotok.audio.decode import decode as decode_audio
    from audiotok.io import downloads, files
    from audiotok.io.array_cells import npy_bytes
    from audiotok.models.codecs import load_codec

    stems = {Path(path).stem for path in audio}
    if to and len(stems) < len(audio):
        raise AudiotokError("Two of the files have the same stem, so one's tokens would replace the other's.")
    codec = load_codec(model, codebooks, device, revision, frontend=frontend, codebook_size=codebook_size)

    exit_code = 0
    for path in audio:
        try:
            with downloads.local_copy(files.absolute(path)) as local_path:
                tokens = codec.encode_stream(codec.resample(decode_audio(local_path)))
        except (BadInput, OSError) as error:
            # One bad file does not stop the others. An OSError's `strerror` is its message without the path.
            cause = getattr(error, "strerror", None) or error
            print(f"audiotok: {path}: {cause}", file=sys.stderr)
            exit_code = 1
            continue
        if to:
            npy_uri = files.absolute(to / f"{Path(path).stem}.npy")
            with files.atomic_write(npy_uri) as file:
                file.write(npy_bytes(tokens))
        else:
            print(json.dumps({"audio": path, "frames": len(tokens), "tokens": tokens.tolist()}))
    raise typer.Exit(exit_code)


def decode(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A store, or the folder of a dpo or lm export.")],
    which: Annotated[
        str,
        typer.Argument(
            metavar="WHICH",
            help="For a store, a clip's id or index. For dpo, a row number. For lm, a file of ids, or - for stdin.",
        ),
    ],
    to: Annotated[str, typer.Option(metavar="FILE", help="The WAV file to write.")],
    version: VersionNumber = None,
    split: Annotated[str | None, typer.Option(help="The dpo export's split. [default: train]")] = None,
    model: Annotated[str | None, typer.Option(help="The codec to use. [default: the one that made the tokens]")] = None,
    salvage: Annotated[
        bool, typer.Option("--salvage", help="If the ids are malformed, decode the part before the error.")
    ] = False,
) -> None:
    """Turn stored tokens, or the ids that a model generated, back into a WAV file."""
    from audiotok.audio.write_audio import write_wav
    from audiotok.io import files
    from audiotok.outputs.exports.decode_tokens import decode_stored
    from audiotok.outputs.exports.lm.ids_to_audio import decode_ids, parse_ids
    from audiotok.outputs.exports.output_folder import read_layout

    # An export's folder has a layout.json that names its format. A store has no such file.
    export_layout = read_layout(files.absolute(source)) or {}
    if export_layout.get("format") != "lm":  # This is a store or a dpo export, and `which` selects stored tokens.
        samples, rate_hz = decode_stored(source, which, model, version, split)
        write_wav(to, samples, rate_hz)
        return

    # For an lm export, `which` is a file of ids that a model generated. `decode_ids` writes the WAV file itself.
    content = sys.stdin.buffer.read() if which == "-" else Path(which).expanduser().read_bytes()
    ids = parse_ids(content.decode("utf-8-sig", "replace"), which)
    decoded = decode_ids(source, ids, to, model=model, salvage=salvage)
    if decoded.fault:  # With --salvage, this describes the malformed ids at which decoding stopped.
        print(f"audiotok: only the start was decoded: {decoded.fault}.", file=sys.stderr)


def inspect(
    model: ModelArgument,
    tensor: Annotated[str | None, typer.Argument(metavar="[TENSOR]", help="Show this tensor's values.")] = None,
    revision: RevisionOption = None,
) -> None:
    """Print a model's geometry, and its tensors' names, shapes and types."""
    from audiotok.models.checkpoints import find_checkpoint
    from audiotok.models.inspection import pick_tensor
    from audiotok.models.tensors import open_tensors
    from audiotok.recipe.hub_names import BUILT_IN_CODEC, resolve_path_or_name

    if model == BUILT_IN_CODEC:
        tensor_by_name = {}  # It has no weights.
    else:
        checkpoint = find_checkpoint(resolve_path_or_name(model), revision)
        tensor_by_name = open_tensors(checkpoint.paths())

    if tensor is not None:
        requested_tensor = pick_tensor(tensor_by_name, tensor)
        print(f"{tensor}\t{list(requested_tensor.shape)}\t{requested_tensor.dtype}\n{requested_tensor.read()}")
        return

    try:
        print(_describe_geometry(model, revision))
    except AudiotokError as error:  # The model is not a known codec, but its tensors are still worth listing.
        print(f"No geometry: {error}")
    for name, stored_tensor in tensor_by_name.items():
        print(f"{name}\t{list(stored_tensor.shape)}\t{stored_tensor.dtype}")


def _describe_geometry(model: str, revision: str | None) -> str:
    """Return one line with a codec's kind, sample rate, frame size, frame rate and codebooks."""
    from audiotok.models.codecs import find_codec
    from audiotok.models.codecs.base import CodecSettings

    codec = find_codec(CodecSettings(model=model, revision=revision))
    geometry = codec.geometry
    distinct_sizes = " or ".join(str(size) for size in dict.fromkeys(geometry.codebook_sizes))
    return (
        f"{codec.kind}: {geometry.sample_rate_hz} Hz, {geometry.frame_samples} samples a frame, "
        f"{geometry.frame_rate_hz:g} frames a second, {geometry.codebooks} codebooks of {distinct_sizes}"
    )

"""The commands that use a codec with no recipe."""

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
    codebooks: Annotated[int | None, typer.Option(help="Keep the first so many. [default: all]")] = None,
    to: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write STEM.npy files instead.")] = None,
    revision: RevisionOption = None,
    frontend: Annotated[str | None, typer.Option(help="For an ONNX tokenizer: whisper or htk.")] = None,
    codebook_size: Annotated[int | None, typer.Option(help="For an ONNX tokenizer: its vocabulary.")] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Print a few files' tokens, [frames, codebooks], one JSON object a line."""

    from audiotok.audio.decode import decode
    from audiotok.io import downloads, files
    from audiotok.io.array_cells import npy_bytes
    from audiotok.models.codecs import load_codec

    if to and len({Path(name).stem for name in audio}) < len(audio):
        raise AudiotokError("Two of the files have the same stem, so one's tokens would replace the other's.")
    codec = load_codec(model, codebooks, device, revision, frontend=frontend, codebook_size=codebook_size)
    failed = False
    for name in audio:
        try:
            with downloads.local_copy(files.absolute(name)) as path:
                tokens = codec.encode_stream(codec.resample(decode(path)))
        except (BadInput, OSError) as fault:
            print(f"audiotok: {name}: {getattr(fault, 'strerror', None) or fault}", file=sys.stderr)
            failed = True
            continue
        if to:
            with files.atomic_write(files.absolute(to / f"{Path(name).stem}.npy")) as file:
                file.write(npy_bytes(tokens))
        else:
            print(json.dumps({"audio": name, "frames": len(tokens), "tokens": tokens.tolist()}))
    raise typer.Exit(int(failed))


def decode(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A store, or the folder of a dpo or lm export.")],
    which: Annotated[
        str,
        typer.Argument(metavar="WHICH", help="A clip's id or index; a dpo row's number; for lm, a file of ids, or -."),
    ],
    to: Annotated[str, typer.Option(metavar="FILE", help="The WAV file to write.")],
    version: VersionNumber = None,
    split: Annotated[str | None, typer.Option(help="The dpo export's split. [default: train]")] = None,
    model: Annotated[str | None, typer.Option(help="The codec, if not the one that is on record.")] = None,
    salvage: Annotated[bool, typer.Option("--salvage", help="Of malformed ids, decode all before the fault.")] = False,
) -> None:
    """Turn stored tokens, or the ids that a model generated, back into a WAV file."""
    from audiotok.audio.write_audio import write_wav
    from audiotok.io import files
    from audiotok.outputs.exports.decode_tokens import decode_stored
    from audiotok.outputs.exports.lm.ids_to_audio import decode_ids, parse_ids
    from audiotok.outputs.exports.output_folder import read_layout

    if (read_layout(files.absolute(source)) or {}).get("format") != "lm":
        write_wav(to, *decode_stored(source, which, model, version, split))
        return
    given = sys.stdin.buffer.read() if which == "-" else Path(which).expanduser().read_bytes()
    ids = parse_ids(given.decode("utf-8-sig", "replace"), which)
    if fault := decode_ids(source, ids, to, model=model, salvage=salvage).fault:
        print(f"audiotok: only the start was decoded: {fault}.", file=sys.stderr)


def inspect(
    model: ModelArgument,
    tensor: Annotated[str | None, typer.Argument(metavar="[TENSOR]", help="Show this tensor's values.")] = None,
    revision: RevisionOption = None,
) -> None:
    """Print a model's geometry, and its tensors' names, shapes and types."""
    from audiotok.models.checkpoints import find_checkpoint
    from audiotok.models.codecs import find_codec
    from audiotok.models.codecs.base import CodecSettings
    from audiotok.models.inspection import pick_tensor
    from audiotok.models.tensors import open_tensors
    from audiotok.recipe.hub_names import BUILT_IN_CODEC, resolve_path_or_name

    tensors = (
        {} if model == BUILT_IN_CODEC else open_tensors(find_checkpoint(resolve_path_or_name(model), revision).paths())
    )
    if tensor is not None:
        picked = pick_tensor(tensors, tensor)
        print(f"{tensor}\t{list(picked.shape)}\t{picked.dtype}\n{picked.read()}")
        return
    try:
        codec = find_codec(CodecSettings(model=model, revision=revision))
        it = codec.geometry
        sizes = " or ".join(map(str, dict.fromkeys(it.codebook_sizes)))
        print(
            f"{codec.kind}: {it.sample_rate_hz} Hz, {it.frame_samples} samples a frame, "
            f"{it.frame_rate_hz:g} frames a second, {it.codebooks} codebooks of {sizes}"
        )
    except AudiotokError as error:  # its tensors are still worth seeing
        print(f"No geometry: {error}")
    for name, entry in tensors.items():
        print(f"{name}\t{list(entry.shape)}\t{entry.dtype}")

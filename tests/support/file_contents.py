"""Make the bytes of small audio files and archives in memory."""

import io
import tarfile
import zipfile

import soundfile

from tests.support.corpus import sound


def saved(samples, format, rate=16_000, **options):
    """Return the bytes of an audio file that holds these samples."""
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format, **options)
    return file.getvalue()


def wav(name):
    """Return the bytes of a short WAV file, which are the same for the same name."""
    return saved(sound(name, 0.1), "WAV")


def samples(*keys):
    """Return archive members by name: a WAV file and a caption for each key."""
    members = {}
    for key in keys:
        members[f"{key}.wav"] = wav(key)
        members[f"{key}.txt"] = key.encode()
    return members


def tar(members, mode="w", **options):
    """Return the bytes of a tar. Give `members` as a dict, or as pairs if a name repeats."""
    file = io.BytesIO()
    pairs = members.items() if isinstance(members, dict) else members
    with tarfile.open(fileobj=file, mode=mode, **options) as archive:
        for name, content in pairs:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


class Pipe(io.BytesIO):
    """A file that cannot seek. A zip that is written to it has each member's size after the member's data."""

    def seek(self, *_):
        raise OSError


def zipped(members, method=zipfile.ZIP_DEFLATED, file=io.BytesIO):
    """Return the bytes of a zip. `file` is the class of the file that it is written to."""
    target = file()
    with zipfile.ZipFile(target, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return target.getvalue()

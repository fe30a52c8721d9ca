"""Write subtitles for tests."""


def timestamp(seconds):
    milliseconds = round(seconds * 1000)
    return f"00:{milliseconds // 60_000:02}:{milliseconds // 1000 % 60:02},{milliseconds % 1000:03}"


def srt(*cues):
    """Return the SubRip text of cues, each given as (start in seconds, end in seconds, text)."""
    numbered = enumerate(cues, 1)
    return "".join(f"{number}\n{timestamp(a)} --> {timestamp(b)}\n{text}\n\n" for number, (a, b, text) in numbered)


def in_turn(*texts):
    """Return the SubRip text of cues that last 4 seconds each, one directly after another."""
    return srt(*((4 * index, 4 * index + 4, text) for index, text in enumerate(texts)))


SRT = "1\n00:00:00,500 --> 00:00:04,000\nOne, <i>two</i>\nthree\n\n2\n00:00:04,000 --> 00:00:08,250\n42\n"
CUES = [(500, 4000, "One, two three"), (4000, 8250, "42")]
ASS = """[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Comment: 0,0:00:00.00,0:00:09.00,Default,,0,0,0,,nobody says this
Dialogue: 0,0:00:04.00,0:00:08.25,Default,Bob,0,0,0,,42{check this}
Dialogue: 0,0:00:00.50,0:00:04.00,Default,Ann,0,0,0,,One,\\h{\\i1}two{\\i0}\\Nthree
Dialogue: 1,0:00:00.50,0:00:04.00,Shadow,Ann,0,0,0,,{\\blur3}One, two\\nthree
Dialogue: 0,0:00:01.00,0:00:02.00,Sign,,0,0,0,,{\\p1}m 0 0 l 9 9
"""

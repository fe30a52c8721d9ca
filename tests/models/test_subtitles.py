"""Subtitles give the words that are spoken, once each, with their times and their speakers."""

import pytest

from audiotok.errors import BadInput
from audiotok.models.speech.cutting import join_into_clips
from audiotok.models.speech.subtitles import parse_subtitles, read_subtitles
from tests.support.corpus import DATA, needs_data
from tests.support.subtitle_text import ASS, CUES, SRT, in_turn, srt

FIRST_VTT = "WEBVTT\n\n00:00.500 --> 00:04.000\nOne, two three"
SECOND_VTT = "WEBVTT\n\n00:04.000 --> 00:08.250\n42\n"


def cues(text):
    return [(segment.start, segment.end, segment.text) for segment in parse_subtitles(text) if not segment.reason]


def texts(text):
    return [spoken for *_, spoken in cues(text)]


def clips(text, recording_ms=None):
    """Return the text, or the reject reason, and the speaker of the longest clips that the subtitles allow."""
    segments = [segment._replace(cut_cost=1) for segment in read_subtitles(text, recording_ms).segments]
    return [(clip.reason or clip.text, clip.speaker) for clip in join_into_clips(segments, 1, 60_000)]


@pytest.mark.parametrize(
    "text",
    [
        SRT,
        ASS,
        ASS.replace("Dialogue: 0", "Dialogue: Marked=0"),
        SRT.replace("\n", "\r\n"),
        SRT.replace("\n", "\r"),
        SRT.replace("\n", "\r\r\n"),
        SRT.replace("\n", "\n\n"),
        SRT.replace("\n\n", "\n"),
        SRT.replace("\n\n", "\n \n\n").replace(" --> ", "-->"),
        SRT.replace("-->", "->"),
        SRT + "\n3\n",
        SRT + SRT,
        "WEBVTT\n\nNOTE a --> b\n\nfirst\n00:00.5 --> 00:04.000 align:start\n<v Ann>One,&nbsp;two {\\an8}three\n\n"
        "NOTE more\nof it\n\nsecond\n00:04.000 --> 00:08.250\n<c.loud>42</c>\n\n00:09.000 --> 00:12.000\n[Music] ♪\n",
        "\n".join(reversed(SRT.split("\n\n"))),
        f"{FIRST_VTT}\n\nempty\n00:04.000 --> 00:04.000\n\nnamed\n00:04.000 --> 00:08.250\n42",
        f"{FIRST_VTT}\n\n{SECOND_VTT}",
        f"{FIRST_VTT}\n\ufeff{SECOND_VTT}",
        f"{FIRST_VTT}{SECOND_VTT}",
        FIRST_VTT.replace("VTT", "VTT\nX-TIMESTAMP-MAP=MPEGTS:900000,LOCAL:00:00:00.000")
        + "\n\nWEBVTT\nX-TIMESTAMP-MAP=LOCAL:00:00:00.000,MPEGTS:1260000\n\n00:00.000 --> 00:04.250\n42",
    ],
)
def test_subtitles_read_the_same_however_they_were_saved(text):
    assert [(segment.start, segment.end, segment.text) for segment in parse_subtitles(text)] == CUES


@pytest.mark.parametrize(
    "text",
    [
        *("cut&copy", "a<b and c>d", "u<v and w>x", "R&D; &copycat; I <3 you", "set {a, b} and a[0]", r"C:\home\Notes"),
        *("so <laugh> it <chuckle> <sigh> <cough> <sniffle> <groan> <yawn> <gasp> <giggle>", "<laugh>"),
        *("the king (who was old) died", "(a) the first point", "the agency (NASA) said", "-5 degrees", "--and then"),
        *("Note: it is late", "NOTE: it is late", "He said: Stop", "10:30 is late", "At 10:30 we go", "see http://a.b"),
        *("x >> 2", "10:30 -> lunch", "می\u200cروم", "他说\uff1a你好"),
    ],
)
def test_speech_that_looks_like_markup_or_a_label_stays_as_it_is(text):
    assert clips(in_turn(text, "and more")) == [(f"{text} and more", None)]


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("it\\h\nis\\Nso<br/>\\h\\h", "it is so"),
        ("\u200b \u200bit \u202bis\u202c s\u00ado \u200d", "it is so"),
        ('<font color="red">it</font> <span class="a">is</span> {y:i}<x>so</x>', "it is so"),
        ("Tom &amp; Jerry&#39;s &lt;laugh&gt;", "Tom & Jerry's <laugh>"),
        ("<ruby>漢<rp>(</rp><rt>kan</rt><rp>)</rp></ruby>字", "漢字"),
        ("[clears throat] well [door\ncloses], yes (laughs) so", "well, yes so"),
        ("(softly)\nit is. (Bell rings) So", "it is. So"),
        ("( voice fades ):\n♪ it is so ♪", "it is so"),
        ("\uff08拍手\uff09你好\n世界【音楽】。", "你好世界。"),
        ("こんにちは、\n世界", "こんにちは、世界"),
        ("สวัสดี\nครับ", "สวัสดีครับ"),
        ("안녕\n하세요", "안녕 하세요"),
        ("我用\nPython", "我用 Python"),
    ],
)
def test_caption_holds_only_what_is_said(written, spoken):
    assert texts(in_turn(written)) == [spoken]


def test_chinese_cues_are_joined_without_a_space():
    assert clips(in_turn("你好。", "“世界”")) == [("你好。“世界”", None)]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["<v Ann>a", "<v.loud Ann>b</v>", "<v Bob>c", "d"], [("a b", "Ann"), ("c", "Bob"), ("d", None)]),
        (["ANN: a", "b", "MAN 2:\nc", "&gt;&gt; d", "e"], [("a b", "ANN"), ("c", "MAN 2"), ("d e", None)]),
        (["ANN (softly): a", "ANN [on radio]: (sighs) b"], [("a b", "ANN")]),
        (["NARRATOR:", "a", "Note: b"], [("a Note: b", "NARRATOR")]),
        (["[SPEAKER_00]: a", "[SPEAKER_01]: b"], [("a", "SPEAKER_00"), ("b", "SPEAKER_01")]),
        (["Ann Lee: a", "Bob: He said: b"], [("a", "Ann Lee"), ("He said: b", "Bob")]),
        (["Ann: A", "b", "c", "Bob: D", "e", "Paris: f", "g"], [("A b c", "Ann"), ("D e Paris: f g", "Bob")]),
        (["ann: a", "ann: b", "bob: c", "bob: d"], [("a b", "ann"), ("c d", "bob")]),
        (["张三\uff1a你好", "李四\uff1a再见"], [("你好", "张三"), ("再见", "李四")]),
        (["a", "Paris: A city", "b", "c", "Rome: Another"], [("a Paris: A city b c Rome: Another", None)]),
        (["AND", "ONE THING: GO", "ON", ">> ANN: YES"], [("AND ONE THING: GO ON", None), ("YES", "ANN")]),
        (["- Hi.", "there", "-Hello.", ">> So"], [("Hi. there", None), ("Hello.", None), ("So", None)]),
        (["the thing\n- a big one -", "- is here"], [("the thing - a big one - - is here", None)]),
        (["- [laughs]\n- Hello."], [("Hello.", None)]),
    ],
)
def test_speakers_are_named_and_no_clip_joins_two(written, expected):
    assert clips(in_turn(*written)) == expected


@pytest.mark.parametrize(
    "text",
    ["- Hi.\n- Hello.", "Hi.\n- Hello.", "- Hi. - Hello.", "hi >> Hello", "<v A>Hi</v> <v B>Hello", "A: hi\nB: so"],
)
def test_cue_with_two_speakers_is_rejected_alone(text):
    assert [spoken for spoken, _ in clips(in_turn("before", text, "after"))] == ["before", "several_speakers", "after"]


def test_doubtful_label_is_kept_with_a_warning():
    segments, [warning] = read_subtitles(in_turn("Ann: Hello", "a", "b"))
    assert segments[0].text == "Ann: Hello"
    assert "may be a speaker's label" in warning


def test_rolling_subtitles_give_each_line_once_and_a_line_said_twice_twice():
    text = srt(
        (0, 2, " \nno<00:00:01.000><c> way</c>"),
        (2, 2.01, "no way\n "),
        (2.01, 4, "no way\nno<00:00:03.000><c> way</c>"),
        (4, 4.01, "no way\n "),
        (4.01, 7, "no way\nit's<00:00:05.000><c> true</c>"),
    )
    assert cues(text) == [(0, 2010, "no way"), (2010, 4010, "no way"), (4010, 7000, "it's true")]


@pytest.mark.parametrize(
    ("shown", "spoken"),
    [
        (["a", "a\nb", "a\nb\nc", "b\nc\nd", "c\nd\ne"], ["a", "b", "c", "d", "e"]),
        (["a", "a b", "a b c", "a", "a d"], ["a b c", "a d"]),
        (["你", "你好", "你好吗"], ["你好吗"]),
        (["a", "a b", "a b\nc", "a b\nc d", "c d\ne", "c d\ne f"], ["a b c d", "e f"]),
        (["<u>a</u> b", "a b", "a <u>b</u>", "<u>c</u> d", "c <u>d</u>"], ["a b", "c d"]),
        (['<font color="red">a</font> b', 'a <font color="red">b</font>'] * 2, ["a b", "a b"]),
        ([r"{\c&HFF&}a{\r} b", r"a {\c&HFF&}b"], ["a b"]),
        (["No!", "No!", "<i>No!</i>", "No! Never!", "Go"], ["No!", "No!", "No!", "No! Never!", "Go"]),
    ],
)
def test_text_is_kept_as_often_as_it_is_said(shown, spoken):
    assert texts(in_turn(*shown)) == spoken
    assert (cues(in_turn(*shown))[0][0], cues(in_turn(*shown))[-1][1]) == (0, 4000 * len(shown))


def test_cue_that_is_written_twice_counts_once():
    assert cues(srt((0, 3, "a"), (0, 3, "b"), (0, 3, "a"), (4, 7, "c"), (4.04, 7.04, "c"))) == [
        (0, 3000, "a b"),
        (4000, 7040, "c"),
    ]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([(0, 3), (2, 4), (5, 7.1), (7, 9), (10, 11)], [(0, 4, "a b"), (5, 7, "c"), (7, 9, "d"), (10, 11, "e")]),
        ([(0, 4), (2, 6), (4, 8)], [(0, 2, "a"), (2, 4, "b"), (4, 8, "c")]),
        ([(0, 4), (0, 4), (0, 4), (5, 9), (5, 9)], [(0, 4, "a b c"), (5, 9, "d e")]),
        ([(0, 6), (1, 2), (5, 9), (7, 11), (9, 13)], [(0, 13, "a b c d e")]),
        ([(0, 3.01), (3, 6.01), (6, 9), (7, 10)], [(0, 3, "a"), (3, 6, "b"), (6, 10, "c d")]),
    ],
)
def test_overlapping_cues_keep_their_text_with_their_sound(times, expected):
    text = srt(*((start, end, letter) for (start, end), letter in zip(times, "abcde", strict=False)))
    assert cues(text) == [(1000 * start, 1000 * end, letters) for start, end, letters in expected]


def test_overlap_of_two_speakers_is_rejected():
    text = srt((0, 4, "<v A>a"), (2, 6, "<v B>b"), (4, 8, "<v A>c"), (8, 9, "<v A>d"))
    assert clips(text) == [("several_speakers", None), ("d", "A")]


@pytest.mark.parametrize("titles", [[(0, 12, "Title")], [(0, 12, "Title"), (0, 600, "a.com")], [(0.2, 11, "Title")]])
def test_title_over_the_whole_recording_costs_only_itself(titles):
    text = srt((0, 4, "the first line"), *titles, (4, 8, "the second"), (8, 12, "the third"))
    assert clips(text) == [("title_cue", None)] * len(titles) + [("the first line the second the third", None)]


def test_long_cue_with_short_replies_is_no_title():
    assert texts(srt((0, 9, "a long story goes on and on"), (2, 3, "oh"), (5, 6, "yes"))) == [
        "a long story goes on and on oh yes"
    ]


@pytest.mark.parametrize("late_cue", [(5, 6, "late"), (4.9, 9, "a sentence that cannot fit"), (5, 5, "late")])
def test_text_past_the_recording_s_end_is_in_no_caption(late_cue):
    assert clips(srt((0, 3, "one"), (3, 5.5, "two"), late_cue), 5000) == [("one two", None), ("bad_span", None)]


@pytest.mark.parametrize(
    ("timing", "words"),
    [
        ("00:00:08,000 --> 00:00:04,000\n", "line 6 ends before it starts"),
        ("00:00:04,000 --> 00:00:0x,000\n", "line 6 has no timing like"),
        ("00:00:O4,000 --> 00:00:08,000\n", "line 6 has no timing like"),
        ("00:00:04,000 00:00:08,000\n", "line 6 has no timing like"),
        ("", "line 5 has no timing line"),
    ],
)
def test_bad_cue_costs_only_itself_and_says_where_it_is(timing, words):
    text = srt((0, 4, "a"), (4, 5, "b"), (5, 9, "c")).replace("00:00:04,000 --> 00:00:05,000\n", timing)
    assert clips(text) == [("a", None), ("bad_cue", None), ("c", None)]
    assert words in parse_subtitles(text)[1].detail


@pytest.mark.parametrize("line", ["Dialogue: 0,0:00:0x.00,0:00:09.00,,,0,0,0,,a", "Dialogue: 0,0:00:09.00"])
def test_bad_line_of_substation_costs_only_itself(line):
    assert cues(ASS + line) == CUES
    assert [segment.reason for segment in parse_subtitles(ASS + line)].count("bad_cue") == 1


def test_appended_file_whose_times_start_again_is_rejected():
    text = in_turn("a", "b") + in_turn("c", "d", "e")
    assert clips(text) == [("a b", None)] + [("bad_cue", None)] * 3


@pytest.mark.parametrize(("text", "words"), [("hello", "no timed text"), (srt((4, 1, "a")), "line 2 ends before")])
def test_subtitles_with_no_good_cue_say_why(text, words):
    with pytest.raises(BadInput, match=words):
        parse_subtitles(text)


@needs_data
def test_youtube_s_own_file_gives_each_word_once():
    said = cues((DATA / "corpora/youtube/youtube_dl.vtt").read_text())
    assert [text for *_, text in said] == ["yeah", "what", "this will happen is I'm telling"]
    assert said[-1][:2] == (304_080, 305_400)

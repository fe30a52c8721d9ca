"""These tests use the review page in a real browser, by keyboard and by mouse."""

import pytest
from playwright.sync_api import expect

import audiotok
from audiotok.ingest.edits.read_edits import Edit, read_edits
from audiotok.outputs.review.clip_index import PAGE_CLIPS
from tests.support.corpus import Corpus, run, voice
from tests.support.reviewing import HOSTILE, recipe_to_review, reviewing
from tests.support.servers import command
from tests.support.shared_server import serving
from tests.support.transcription import transcriber


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("served"))
    run(recipe_to_review(corpus))
    with reviewing(corpus.recipe_path) as corpus.url:
        yield corpus


@pytest.fixture
def opened(served, page):
    """Yield the page on a corpus with no edits. It must have no error, and must ask no other server."""
    (served.root / "edits.csv").unlink(missing_ok=True)
    wrong = []
    page.on("request", lambda request: request.url.startswith((served.url, "blob:")) or wrong.append(request.url))
    page.on("console", lambda message: "Failed to load resource" in message.text or wrong.append(message.text))
    for event in ("dialog", "pageerror"):
        page.on(event, wrong.append)
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(served.url)
    expect(page.locator("#would-keep")).to_contain_text("in force")
    yield page
    assert wrong == []


def saved(corpus):
    return read_edits(str(corpus.root / "edits.csv")).by_id


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def search_for(page, words, expected_id):
    press(page, "/")
    expect(page.locator("#search")).to_be_focused()
    page.locator("#search").fill(words)
    press(page, "Enter")
    expect(page.locator("#clip-id")).to_contain_text(expected_id)


def type_text(page, text):
    press(page, "e")
    expect(page.locator("#text")).to_be_focused()
    press(page, "ControlOrMeta+a")
    page.keyboard.type(text)
    press(page, "Enter")


def expect_playing(page, seconds):
    page.wait_for_function(
        "seconds => { const { paused, duration } = document.querySelector('audio'); "
        "return !paused && Math.abs(duration - seconds) < 0.3 }",
        arg=seconds,
    )


def test_edits_outlast_a_restart_and_the_next_deployment_run_publishes_them_with_nothing_encoded(corpus, server, page):
    recipe = recipe_to_review(corpus)
    run(recipe)
    with reviewing(recipe) as url:
        page.goto(url)
        expect(page.locator("#clips")).to_be_focused()
        search_for(page, "dgo", "clips/1.wav")
        type_text(page, "A lazy dog")
        expect(page.locator("#pending")).to_have_text("1 edit to publish")
        search_for(page, "müller", "clips/2.wav")
        press(page, "d")
        expect(page.locator("#pending")).to_have_text("2 edits to publish")

    with reviewing(recipe) as url:
        page.goto(url)
        page.locator("#pending").click()
        expect(page.locator("#commands")).to_contain_text("prefect deployment run audiotok/manual")
        page.locator("#show-pending").click()
        expect(page.locator("#clips .text")).to_have_text(["A lazy dog", "Café Müller"])
        expect(page.locator("#clips .dropped .text")).to_have_text("Café Müller")

        with serving(server, recipe) as serve:
            watch = "--watch", "--watch-timeout", 150, "--watch-interval", 1
            assert command("prefect", "deployment", "run", "audiotok/manual", *watch).returncode == 0, serve.output()
        page.evaluate("window.dispatchEvent(new Event('focus'))")
        expect(page.locator("#version")).to_have_text("version 2")
        expect(page.locator("#pending")).to_have_text("No edit to publish")

    captions = {clip["id"]: clip["captions"] for clip in corpus.data()}
    assert (captions["clips/1.wav"], "clips/2.wav" in captions) == (["A lazy dog"], False)
    assert server.tasks(server.last_run(), "publish")["codec (reused)"]["state_name"] == "Cached"


def test_quick_keys_each_act_on_the_right_clip_and_undo_takes_them_back(served, opened):
    press(opened, "d", "k", "ArrowDown", "d")
    expect(opened.locator("#pending")).to_have_text("3 edits to publish")
    assert saved(served) == {"clips/1.wav": Edit("drop"), "clips/2.wav": Edit("keep"), "clips/4.wav": Edit("drop")}
    press(opened, "u", "ControlOrMeta+z")
    expect(opened.locator("#pending")).to_have_text("1 edit to publish")
    expect(opened.locator("#clip-id")).to_have_text("clips/2.wav")
    assert saved(served) == {"clips/1.wav": Edit("drop")}


def test_keys_play_the_clip_its_context_and_its_tokens(opened):
    search_for(opened, "first line", "raw/talk.wav@")
    press(opened, " ")
    expect_playing(opened, 2.1)
    press(opened, "c")
    expect_playing(opened, 8.1)
    press(opened, " ")
    expect(opened.locator("#play-label")).to_have_text("Play")
    press(opened, "t")
    expect_playing(opened, 2.1)
    has_ink = "canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"
    assert opened.eval_on_selector("#waveform", has_ink)


@pytest.mark.parametrize("width", [1280, 360])
def test_mouse_does_it_all_and_text_stays_text(served, opened, width):
    opened.set_viewport_size({"width": width, "height": 740})
    opened.locator("#clips li", has_text="cmd()").click()
    expect(opened.locator("#caption")).to_have_text(HOSTILE)
    opened.locator("#edit-text").click()
    opened.locator("#text").fill(f"{HOSTILE}!")
    opened.get_by_role("button", name="Save").click()
    expect(opened.locator("#caption")).to_have_text(f"{HOSTILE}!")
    opened.locator("#edit-speaker").click()
    opened.locator("#new-speaker").fill(HOSTILE)
    opened.locator("#rename").click()
    expect(opened.locator("#toast")).to_have_text("Renamed on 3 clips.")
    assert opened.evaluate("document.documentElement.scrollWidth") == width
    assert opened.locator("img").count() == 0
    assert (served.root / "edits.csv").read_text().count("\"'=cmd()") == 4

    opened.locator("#undo").click()
    opened.locator("#status").select_option("rejected")
    expect(opened.locator("#detail")).to_contain_text("grade is 5")
    opened.locator("#keep").click()
    expect(opened.locator("#wave-message")).to_have_text("No audio")
    assert saved(served) == {"clips/3.wav": Edit(text=f"{HOSTILE}!"), "clips/0.wav": Edit("keep")}


def test_link_holds_the_view(opened):
    opened.locator("#sort").select_option("grade")
    opened.locator("#descending").click()
    search_for(opened, "fox", "clips/5.wav")
    press(opened, "n")
    expect(opened.locator("#clip-id")).to_have_text("clips/4.wav")
    link = opened.url
    opened.goto("about:blank")
    opened.goto(link)
    expect(opened.locator("#clips .text")).to_have_text(["Another fox", "The last fox", "The quick fox"])
    expect(opened.locator("#clip-id")).to_have_text("clips/4.wav")
    expect(opened.locator("#search")).to_have_value("fox")


def test_slider_shows_what_another_limit_would_keep(served, opened):
    seconds = sum(clip["seconds"] for clip in served.data())
    expect(opened.locator("#bars b")).to_have_text("min 6")
    expect(opened.locator("#would-keep b")).to_have_text(f"{seconds:.1f} s")
    opened.locator("#trial").press("Home")
    expect(opened.locator("#would-keep")).to_contain_text(f"A min of 5 would keep {seconds + 0.5:.1f} s")


def test_change_made_elsewhere_is_kept_and_a_clash_loses_neither_text(served, opened):
    (served.root / "edits.csv").write_text("id,text\nclips/1.wav,Theirs\nclips/5.wav,Also theirs\n")
    type_text(opened, "Ours")
    expect(opened.locator("#toast")).to_contain_text("changed elsewhere to 'Theirs'")
    expect(opened.locator("#text")).to_have_value("Ours")
    assert saved(served)["clips/1.wav"].text == "Theirs"
    press(opened, "Enter")
    expect(opened.locator("#toast")).to_have_text("Text saved.")
    assert saved(served) == {"clips/1.wav": Edit(text="Ours"), "clips/5.wav": Edit(text="Also theirs")}


def test_words_in_which_the_caption_and_the_transcript_differ_are_marked(corpus, tiny_whisper, page):
    path = corpus.clip("a.wav", samples=voice("a", 1))
    [said] = transcriber(tiny_whisper, "en").transcribe([[audiotok.read_audio(path)[0]]])
    corpus.table("clips.csv", "file_name,text", [["a.wav", f"{said.text} zebra"]])
    corpus.run(stages={"transcribe": {"model": tiny_whisper, "language": "en"}})
    with reviewing(corpus.recipe_path) as url:
        page.goto(url)
        expect(page.locator("#transcript")).to_have_text(said.text)
        expect(page.locator("mark")).to_have_text(["zebra"])
        expect(page.locator("#scores")).to_contain_text("Character error rate")
        expect(page.locator("#notices")).to_contain_text("add `edits: edits.csv` to the recipe")
        expect(page.locator("#drop")).to_be_disabled()


def test_arrow_keys_cross_from_one_page_of_clips_to_the_next(corpus, page):
    corpus.captioned(PAGE_CLIPS + 1)
    corpus.run(stages={})
    with reviewing(corpus.recipe_path) as url:
        page.goto(f"{url}?clip=clips/{PAGE_CLIPS - 1}.wav")
        expect(page.locator("#clips")).to_be_focused()
        press(page, "ArrowDown", "ArrowDown")
        expect(page.locator("#page")).to_have_text("2 of 2")
        expect(page.locator("#clip-id")).to_have_text(f"clips/{PAGE_CLIPS}.wav")
        press(page, "ArrowUp")
        expect(page.locator("#clip-id")).to_have_text(f"clips/{PAGE_CLIPS - 1}.wav")

"""A perfect transcript scores 0 in every language and convention, and a wrong one does not."""

# ruff: noqa: RUF001  (The texts are in many scripts.)

import random
import subprocess
import sys

import jiwer
import pytest
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from audiotok.models.speech.error_rates import ErrorRates
from audiotok.models.speech.number_words import WrittenNumber, all_readings, can_spell_numbers
from audiotok.models.speech.text_normalization import spoken_letters

SAME_SPEECH = [
    # Notes
    ("en", "<sigh> The more, the better. <chuckle>", "the more the better"),
    ("en", "Well<laugh>yes <clears throat> [door slams] no", "well yes no"),
    ("en", "a<b and c>d", "a b and c d"),
    ("en", "if a < b and c > d", "if a b and c d"),
    ("de", '{\\an8}<i>Ja</i>,<font color="red">gut</font><00:01.500> so', "ja gut so"),
    ("zh", "你好<clears throat>世界［笑］", "你好世界"),
    # Scripts, case and marks
    ("zh", "广州市 房地产 中介", "廣州市房地產中介"),
    ("zh-TW", "他看著裡面，頭髮很乾。", "他看着里面头发很干"),
    ("zh", "我用 iPhone 打电话", "我用ｉＰｈｏｎｅ打电话"),
    ("ja", "コーヒー を 飲む", "ｺｰﾋｰを飲む。"),
    ("th", "สวัสดี ครับ", "สวัสดี\u200bครับ"),
    ("ar", "السَّلَامُ عَلَيْكُمْ", "السـلام عليكم"),
    ("ar", "أنا إلى الآن", "انا الى الان"),
    ("fa", "می\u200cروم کتاب", "ميروم كتاب"),
    ("fa", "می\u200cروم", "می روم"),
    ("he", "שָׁלוֹם צה״ל", "שלום צהל"),
    ("ru", "Ещё молоко\u0301 и всё\u0301", "еще молоко и все"),
    ("tr", "İyi akşamlar, IŞIK İstanbul'da", "iyi akşamlar ışık istanbulda"),
    ("az", "BAKI İLƏ", "bakı ilə"),
    ("de", "Straße in İzmir", "STRASSE in Izmir"),
    ("el", "ΟΔΟΣ", "οδός"),
    ("sr", "Љубав и Ђорђе", "ljubav i đorđe"),
    ("ro", "şi ţară", "și țară"),
    ("vi", "Vie\u0323\u0302t", "việt"),
    # Apostrophes, hyphens and invisible characters
    ("fr", "l’eau, peut\u2011être", "l'eau peut être"),
    ("uk", "пʼять", "п'ять"),
    ("de", "E-Mail geht´s", "Email gehts"),
    ("de", "\ufeffDonau\u00addampfer\u200e", "Donaudampfer"),
    ("en", "don´t be sil\u00adly, ｍａｎ\u200b", "do not be silly man"),
    ("en-GB", "twenty-one colours", "21 colours"),
    # Numbers
    ("de", "Es ist 325 Jahre alt", "Es ist dreihundertfünfundzwanzig Jahre alt"),
    ("de", "325", "drei hundert fünf und zwanzig"),
    ("de", "dreihundert fünfundzwanzig", "dreihundertfünfundzwanzig"),
    ("de", "am 3. Mai 1984", "am dritten Mai neunzehnhundertvierundachtzig"),
    ("de", "1984 Euro und 100 Cent", "tausendneunhundertvierundachtzig Euro und hundert Cent"),
    ("de", "1.234,5 oder -3", "eintausendzweihundertvierunddreißig Komma fünf oder minus drei"),
    ("de", "1.500", "1500"),
    ("de", "3mal 1 Frau", "dreimal eine Frau"),
    ("de", "0176", "null eins sieben sechs"),
    ("fr", "le 1er et la 2ème", "le premier et la deuxième"),
    ("fr", "2e", "2ème"),
    ("fr", "80\u202f000 et 3,25", "quatre-vingt mille et trois virgule vingt-cinq"),
    ("es", "21 casas, 200 mujeres, el 3.º", "veintiuna casas doscientas mujeres el tercero"),
    ("it", "23", "ventitré"),
    ("nl", "22", "tweeëntwintig"),
    ("pl", "z 2 kotami", "z dwoma kotami"),
    ("ru", "в 1990 году с 2 детьми", "в тысяча девятьсот девяностом году с двумя детьми"),
    ("ru", "5-й из 5-ти", "пятый из пяти"),
    ("ru", "2,5", "две целых пять десятых"),
    ("ru", "1,01", "одна целая одна сотая"),
    ("pl", "7,8", "siedem przecinek osiem"),
    ("ja", "3.5", "三点五"),
    ("sr", "25", "двадесет и пет"),
    ("sr", "25", "dvadeset pet"),
    ("ar", "320", "ثلاثمئة وعشرين"),
    ("zh", "2200", "两千二百"),
    ("el", "2000", "δύο χιλιάδες"),
    ("tr", "4'üncü 1923'te", "dördüncü bin dokuz yüz yirmi üçte"),
    ("fi", "3:ssa", "kolmessa"),
    ("ar", "٣ كتب", "ثلاثة كتب"),
    ("fa", "۲۵", "بیست و پنج"),
    ("hi", "२५ और 1,00,000", "पच्चीस और एक लाख"),
    ("zh", "2024年有2个第3名和325人", "二〇二四年有兩個第三名和三百二十五人"),
    ("ja", "３万5000円", "三万五千円"),
    ("ko", "3개와 25년", "세 개와 이십오 년"),
    ("th", "๒๑ คน", "ยี่สิบเอ็ดคน"),
    ("bn", "১,২৩৪", "1234"),
    (None, "Hello, 1,000!", "hello 1000"),
]

DIFFERENT_SPEECH = [
    ("en", "a<b and c>d", "a d"),
    ("de", "a<b und c>d", "a d"),
    ("de", "ja (gut)", "ja"),
    ("de", "schön", "schon"),
    ("de", "wieder sehen", "wiedersehen"),
    ("es", "él está", "el esta"),
    ("el", "πότε", "ποτέ"),
    ("tr", "SIK", "sik"),
    ("ru", "мой", "мои"),
    ("mk", "ќе", "ке"),
    ("hi", "काम", "कम"),
    ("ta", "காலை", "கோலை"),
    ("th", "ข้าว", "ขาว"),
    ("ja", "がき", "かき"),
    ("ja", "後", "后"),
    ("ar", "سأل", "سعل"),
    ("de", "326", "dreihundertfünfundzwanzig"),
    ("de", "326", "325"),
    ("de", "3,5", "35"),
    ("de", "3,5", "drei fünf"),
    ("de", "3,05", "drei Komma fünf"),
    ("de", "200", "hundert"),
    ("de", "3", "minus drei"),
    ("de", "12", "eins zwei"),
    ("fr", "2e", "troisième"),
    ("ru", "1990", "тысяча девятьсот девять"),
    ("ru", "2,5", "две целых пять сотых"),
    ("zh", "3名", "第三名"),
    ("zh", "105", "十五"),
    ("bn", "3.5", "35"),
]


@pytest.fixture(scope="module")
def rates():
    return ErrorRates({})


@pytest.mark.parametrize(("language", "first", "second"), SAME_SPEECH)
def test_same_speech_scores_zero_in_either_direction(rates, language, first, second):
    assert rates.cer_and_wer(first, second, language) == (0, 0)
    assert rates.cer_and_wer(second, first, language) == (0, 0)


@pytest.mark.parametrize(("language", "first", "second"), DIFFERENT_SPEECH)
def test_wrong_word_or_number_is_an_error(rates, language, first, second):
    assert min(rates.cer_and_wer(first, second, language)) > 0
    assert min(rates.cer_and_wer(second, first, language)) > 0


def test_plain_words_score_as_in_jiwer(rates):
    caption, transcript = "der hund lag auf dem sofa", "ein hund lag dem sofas"
    expected = jiwer.cer(caption, transcript), jiwer.wer(caption, transcript)
    assert rates.cer_and_wer(caption, transcript, "de") == pytest.approx(expected, abs=1e-6)


def test_error_beside_a_number_costs_the_same_in_digits_and_in_words(rates):
    caption = "он пришёл с двумя детьми"
    in_words = rates.cer_and_wer(caption, "он ушёл с двумя детками", "ru")
    assert rates.cer_and_wer(caption, "он ушёл с 2 детками", "ru") == in_words
    assert in_words[1] == 0.4


def test_each_character_of_an_unspaced_script_is_a_word(rates):
    assert rates.cer_and_wer("我用 phone 打", "你用phone打", "zh") == (1 / 8, 1 / 4)


@pytest.mark.slow
@pytest.mark.parametrize("language", [code for code in LANGUAGES if code != "en" and can_spell_numbers(code)])
def test_any_reading_of_a_number_is_right_and_another_number_is_wrong(rates, language):
    generator = random.Random(language)
    for _ in range(5):
        numbers = [str(generator.randrange(10 ** generator.randint(1, 7))) for _ in range(3)]
        words = [generator.choice(all_readings(WrittenNumber(number), language)) for number in numbers]
        caption = " oo ".join(words)
        assert rates.cer_and_wer(caption, " oo ".join(numbers), language) == (0, 0), numbers
        numbers[1] = str(int(numbers[1]) + 1)
        assert rates.cer_and_wer(caption, " oo ".join(numbers), language)[0] > 0, numbers


def test_scorer_says_when_it_cannot_spell_a_number(rates):
    assert rates.has_unspelled_numbers("পাঁচ জন", "৫ জন", "bn")
    assert rates.has_unspelled_numbers("5", "five", None)
    assert rates.has_unspelled_numbers("இருபத்தொன்று", "21", "ta")
    assert not rates.has_unspelled_numbers("5 জন", "৫ জন", "bn")
    assert not rates.has_unspelled_numbers("পাঁচ জন", "পাঁচ জন", "bn")
    assert not rates.has_unspelled_numbers("fünf", "5", "de")


HUGE_TEXTS = {
    "digits": "9" * 20_000,
    "groups": "1" + ",111" * 5000,
    "numbers": " ".join(map(str, range(1000, 4000))),
    "brackets": "<a [" * 20_000 + "x",
    "spaces": "a" + " " * 200_000 + "b",
    "chinese": "廣州3" * 5000,
}


@pytest.mark.slow
@pytest.mark.parametrize("language", ["en", "ru"])
@pytest.mark.parametrize("name", HUGE_TEXTS)
def test_huge_text_is_scored(rates, name, language):
    assert rates.cer_and_wer(HUGE_TEXTS[name], HUGE_TEXTS[name], language) == (0, 0)
    assert rates.cer_and_wer(HUGE_TEXTS[name], "да", language)[0] > 0.5


@pytest.mark.parametrize(
    ("word", "language", "letters"),
    [
        ("“Don’t,”", "en", "dont"),
        ("—", "en", ""),
        ("<laugh>", "en", ""),
        ("1984.", "en", "nineteeneightyfour"),
        ("3.14", "en", "threepointonefour"),
        ("21st", "en", "twentyfirst"),
        ("1,000", "en", "onethousand"),
        ("325", "de", "dreihundertfünfundzwanzig"),
        ("廣州，3個", "zh", "广州三个"),
        ("İyi", "tr", "iyi"),
        ("السَّلَامُ", "ar", "السلام"),
        ("காலை,", "ta", "காலை"),
        ("১২", "bn", "12"),
        ("Straße", None, "strasse"),
    ],
)
def test_spoken_letters(word, language, letters):
    assert spoken_letters(word, language) == letters


def test_spoken_letters_needs_no_model_library():
    program = (
        "import sys; from audiotok.models.speech.text_normalization import spoken_letters;"
        "spoken_letters('第3個', 'zh'); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

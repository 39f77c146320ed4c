"""Short tables are the hard case for telling an encoding, so most of these are as short as a table can be."""

# ruff: noqa: RUF001

import itertools

import pytest

from dnnlib.decoding import decoded
from dnnlib.errors import InputError

RUSSIAN = "кошка собака птица лошадь пёс лес осень платье самолёт да нет".split()
JAPANESE = "猫 犬 鳥 魚 船 冬 桜 ねこ イヌ 三毛猫 自動車 不良品 Tシャツ".split()
WESTERN = "Bär Öl café été cœur île maçã ação niño år ö tè men’s “good” 90° £5 2×2 Nike® cat".split()
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def table(classes):
    return "".join(f"{number}.png;{name}\r\n" for number, name in enumerate(classes))


def misread(tables, encoding):
    return [text for text in tables if decoded(text.encode(encoding), "table") != text]


@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_is_read_without_a_warning(encoding, caplog):
    tables = [table([word]) for word in RUSSIAN + JAPANESE + WESTERN]
    assert not misread([*tables, "ファイル名;ラベル\r\n" + table(["猫"]), ""], encoding) and not caplog.messages


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", [*RUSSIAN, "кіт", "їжак"]),
        ("cp1251", [word.capitalize() for word in RUSSIAN]),
        ("koi8_r", [word.capitalize() for word in RUSSIAN]),
        ("cp932", JAPANESE),
        ("cp1252", WESTERN),
        ("cp1252", [word.capitalize() for word in WESTERN]),
    ],
)
def test_any_two_words_tell_their_code_page(encoding, words):
    assert not misread(map(table, itertools.combinations(words, 2)), encoding)


@pytest.mark.parametrize(("encoding", "words"), [("cp1251", ["КОШКА", "СОБАКА"]), ("koi8_r", ["кошка", "собака"])])
def test_capitals_in_cp1251_are_told_from_small_letters_in_koi8(encoding, words):
    assert not misread([table(words)], encoding)


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "café"), ("cp1251", "кошка"), ("cp932", "猫")])
def test_one_word_at_the_end_of_a_long_table_is_enough(encoding, word):
    assert not misread([table(["cat"] * 20_000 + [word])], encoding)


def test_one_odd_word_does_not_outweigh_the_others():
    assert not misread([table(["björn", "häst", "åäö"])], "cp1252")
    assert not misread([table(["кошка", "птица", "cобака with a Latin c"])], "cp1251")


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "ж"), ("cp1250", "kočka"), ("cp1253", "γάτα")])
def test_letters_that_may_be_wrong_are_shown_with_the_cure(encoding, word, caplog):
    found = decoded(table([word]).encode(encoding), "--labels a.csv").split(";")[1].strip()
    (message,) = caplog.messages
    assert message.startswith("--labels a.csv is not in UTF-8") and found in message and "save it as UTF-8" in message


def test_bytes_that_cp1252_lacks_do_not_spoil_the_rest():
    text = decoded(("fichier;espèce\r\n" + table("01")).encode("mac_roman"), "table")
    assert text.endswith(table("01"))


def test_a_file_in_no_encoding_is_refused_with_the_cure():
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decoded(table(["cat"]).encode("utf-16")[:-1], "table")

"""Tables of labels, in the layouts and encodings that people save them in."""

from pathlib import Path

import pytest

from tests.support.commands import assert_refused
from tests.support.datasets import labels_of, photo, save, sources_of, written

TABLES = {
    "plain": b"a.png,cat\nb.png,dog\nc.png,cat\n",
    "German Excel": "Datei;Klasse\r\na.png;cat\r\nb.png;dog\r\nc.png;cat\r\n;\r\n".encode("utf-8-sig"),
    "Unicode text": "file\tclass\r\nc\tcat\r\nB.PNG\tdog \r\nC:\\in\\a.png\tcat".encode("utf-16"),
    "class first": b"class,file\ncat,a.png\ndog,b.png\ncat\0,c.png\n",
    "Mac": b'sep=,\r"a.png","cat",\r"b.png","dog",\r"c.png","cat",',
    "name in the middle": b"id,filename,species\n1,a.png,cat\n2,b.png,dog\n3,c.png,cat\n",
    "pandas, shuffled": b",file,kind\n7,c.png,cat\n0,a.png,cat\n4,b.png,dog\n",
    "R": b'"file" "kind"\n"1" "a.png" "cat"\n"2" "b.png" "dog"\n"3" "c.png" "cat"\n',
    "spaces": b"a.png cat\nb.png   dog\nc.png cat\n",
    "name and path": b"a,cat,data/a.png\nb,dog,data/b.png\nc,cat,data/c.png\n",
    "one headed label": b"Pets, 2024\nsplit,image,Label\ntest,x,dog\ntest,a,cat\ntrain,b,dog\ntrain,c,cat\n",
    "title and totals": b"Pets 2024\n\nfile;kind\na.png;cat\nb.png;dog\nc.png;cat\nTotal;3\n",
    "an optional column": b"file,label,note\na.png,cat\nb.png,dog,blurred; old\nc.png,cat\n",
    "another delimiter in each row": b"file,label,tags\na.png,cat,x|y\nb.png,dog,x|z\nc.png,cat,y|z\n",
    "absent images first": b"".join(b"%d.png;cat\n" % n for n in range(99)) + b"a.png;cat\nb.png;dog\nc.png;cat",
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_gives_the_same_classes_however_it_was_saved(tool, three, table):
    Path("labels.csv").write_bytes(TABLES[table])
    _, listing = written(tool("--labels labels.csv"))
    assert (labels_of(listing), listing["class_names"]) == ([0, 1, 0], ["cat", "dog"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a.png,x\nb.png,y", "does not name 1 image: in/c.png"),
        ("a.png,x\nb.png,\nc.png,y", "line 2 gives b.png no class"),
        ("a.png,1\nb.png,#DIV/0!\nc.png,0", "line 2 gives b.png no class"),
        ("a.png,x\na.png,y", "line 2 gives a.png a second class"),
        ("a.png,Cat\nb.png,cat\nc.png,cat", "differ only in case"),
        ("a.png,1\nb.png,0.5\nc.png,0", "0.5 is neither"),
        ("file,kind,age\na.png,x,1\nb.png,y,2\nc.png,x,3", "2 (kind) with 'x', 3 (age) with '1'"),
        ("a.png,x,p\nb.png,y,q\nc.png,x,p", "Give --label-column"),
        ("file,label\na.png,x\nb.png,big, red\nc.png,x", "line 3 has 3 columns, but there are 2 headings"),
        (",file,kind\n0,a.png,\n1,b.png,\n2,c.png,", "line 2 gives a.png no class"),
        ("id,file,label\n5,a.png,\n6,b.png,\n7,c.png,", "line 2 gives a.png no class"),
        ("id,file,kind\n1,a.png,\n2,b.png,\n3,c.png,", "line 2 gives a.png no class"),
        ("a.png:x\nb.png:y\nc.png:x", "It begins 'a.png:x'"),
    ],
)
def test_an_ambiguous_table_is_refused_by_its_line(tool, three, text, words):
    Path("labels.csv").write_text(text)
    assert_refused(tool("--labels labels.csv"), words)


@pytest.mark.parametrize("column", ["Age", "3"])
@pytest.mark.parametrize("top", ["file label age", "3\nlabel age"], ids=["headed", "as CelebA"])
def test_a_column_is_chosen_by_its_heading_or_its_number(tool, three, top, column):
    Path("labels.txt").write_text(f"{top}\na.png x 2\nb.png y 0\nc.png x 1\n")
    assert_refused(tool("--labels labels.txt --label-column breed"), "breed", "2 (label) with 'x', 3 (age)")
    assert labels_of(written(tool(f"--labels labels.txt --label-column {column}"))[1]) == [2, 0, 1]


@pytest.mark.parametrize(
    ("names", "text", "classes"),
    [
        ("0 1 2", ",id,label\n0,2,x\n1,0,y\n2,1,z", "y z x"),
        ("0 1 2", "n,file,kind\n0,2.png,x\n1,0.png,y\n2,1.png,z", "y z x"),
        ("0 1 2", ",kind,label\n0,p,x\n1,p,y\n2,q,z", "x y z"),
        ("01 02 03", "01 Boeing 707\n02 A300\n03 Cessna 172", "Boeing_707 A300 Cessna_172"),
        ("a my_b c", "a.png x\nmy b.png y\nc.png z", "x y z"),
    ],
)
def test_row_numbers_and_spaces_are_not_taken_for_what_they_are_not(tool, names, text, classes):
    for name in names.split():
        save(photo(0, (8, 8)), f"in/{name.replace('_', ' ')}.png")
    Path("labels.csv").write_text(text)
    _, listing = written(tool("--labels labels.csv"))
    found = {name: listing["class_names"][n] for name, n in zip(sources_of(listing), labels_of(listing), strict=True)}
    assert [found[f"{name.replace('_', ' ')}.png"].replace(" ", "_") for name in names.split()] == classes.split()


def test_a_row_never_labels_a_file_of_that_name_in_another_folder(tool):
    for number, name in enumerate(["cats/1.png", "dogs/3.png"]):
        save(photo(number, (8, 8)), f"in/{name}")
    Path("labels.csv").write_text("dogs/3.png,dog\ndogs/1.png,dog\n")
    assert_refused(tool("--labels labels.csv"), "does not name 1 image: in/cats/1.png")
    Path("labels.csv").write_text("cats/1.png,cat\ndogs/1.png,dog\n/old/place/dogs/3.png,dog\n")
    result = tool("--labels labels.csv")
    assert labels_of(written(result)[1]) == [0, 1] and "1 row named no image: dogs/1.png" in result.stdout


def test_decimal_commas_are_not_taken_for_the_delimiter(tool, three):
    Path("labels.csv").write_text("a.png;1,00\nb.png;0,00\nc.png;1,00\n")
    assert labels_of(written(tool("--labels labels.csv"))[1]) == [1, 0, 1]


def test_a_table_that_has_lost_its_classes_gets_a_warning(tool, three):
    Path("labels.csv").write_text("id,file\n0,a.png\n1,b.png\n2,c.png\n")
    assert "column 1 (id) of --labels gives every image a class of its own" in tool("--labels labels.csv").stdout


@pytest.mark.parametrize(
    ("encoding", "first", "second"),
    [("cp1251", "кошка", "птица"), ("koi8_r", "кошка", "птица"), ("cp932", "犬", "猫"), ("cp1252", "Bär", "Hund")],
)
def test_a_table_in_a_code_page_keeps_its_letters_and_says_how_it_was_read(tool, three, encoding, first, second):
    Path("labels.csv").write_bytes(f"a.png;{first}\r\nb.png;{second}\r\nc.png;{first}\r\n".encode(encoding))
    result = tool("--labels labels.csv")
    _, listing = written(result)
    assert (labels_of(listing), listing["class_names"]) == ([0, 1, 0], [first, second])
    assert "--labels labels.csv is not in UTF-8" in result.stderr and f"As {encoding} it has {first}" in result.stderr


@pytest.mark.parametrize(
    ("encoding", "name", "label"), [("cp1251", "imgж", "м"), ("koi8_r", "ДОМ", "ДА"), ("cp932", "薔薇", "蕾")]
)
def test_the_names_of_the_images_tell_a_code_page_that_the_words_do_not(tool, encoding, name, label):
    save(photo(0, (8, 8)), f"in/{name}.png")
    Path("labels.csv").write_bytes(f"{name}.png,{label}\n".encode(encoding))
    assert written(tool("--labels labels.csv"))[1]["class_names"] == [label]

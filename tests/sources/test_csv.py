import csv
import io
import pickle
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from preprocessors import Loader, Mask, storage
from preprocessors.cli import main
from preprocessors.files import locate
from tests.storage.drawn import contents, encoded, open_source, pack, picture, read_all

NAMES = ["a/1.jpg", "b/2 x.jpg", "b/é.jpg"]
CLEAN = 'path,label,id,weight,note\na/1.jpg,dog,007,0.5,"x, y; z"\nb/2 x.jpg,cat,010,2,\nb/é.jpg,dog,123,1e3,=A1\n'
VALUES = {"label": [1, 0, 1], "id": ["007", "010", "123"], "weight": [0.5, 2, 1000], "note": ["x, y; z", None, "=A1"]}
JPEGS = [encoded(picture(i)) for i in range(3)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos [1]")
    for name, data in zip(NAMES, JPEGS, strict=True):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(data)
    return root


def saved(root, text, name="list.csv"):
    (root / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return root / name


def column(root, cells, header="label"):
    return saved(root, f"path;{header}\n" + "".join(f"a/1.jpg;{cell}\n" for cell in cells))


def values(path, **options):
    columns = read_all(path, **options).columns
    return {name: v.tolist() if isinstance(v, torch.Tensor) else v for name, v in columns.items() if name != "path"}


def rewritten(rows=None, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows or csv.reader(io.StringIO(CLEAN)))
    return file.getvalue()


def test_the_loader_and_pack_give_the_same_rows(root, tmp_path):
    manifest = saved(root, CLEAN)
    for source, paths in ((manifest, [str(root / name) for name in NAMES]), (pack(manifest, tmp_path / "out"), NAMES)):
        loader = Loader(source, batch_size=3)
        (batch,) = loader
        assert loader.classes == ["cat", "dog"] and batch["image"].shape == (3, 3, 24, 32) and batch["path"] == paths
        assert batch["label"].dtype == torch.int64 and batch["weight"].dtype == torch.float64
        assert values(source) == VALUES
        assert [bytes(file) for file in read_all(source).images["image"].files] == JPEGS
    copy = pickle.loads(pickle.dumps(open_source(manifest)))
    assert copy.column("weight").tolist() == VALUES["weight"] and copy.read(np.array([2])).columns["id"] == ["123"]


SAVED_FORMS = {
    "semicolons": rewritten(delimiter=";"),
    "tabs": rewritten(delimiter="\t"),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + CLEAN,
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "headers": CLEAN.replace("path,label,id", " Path ,LABEL, Id\xa0"),
    "empty rows": "\n" + CLEAN.replace("\nb/2", "\n\n  \n,,,,\nb/2") + ",,,,\n\n",
    "title": 'Photos, by path; from "the archive\n\nExported,today\n' + CLEAN,
    "separator line": "sep=;\n" + rewritten(delimiter=";"),
    "backslashes": CLEAN.replace("a/", ".\\a\\").replace("b/", "b\\"),
    "spaces": CLEAN.replace(",dog,", " , dog ,").replace(',"', ', "'),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "accents apart": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_as_people_save_them(root, form):
    manifest = saved(root, SAVED_FORMS[form], "list.CSV")
    assert values(manifest) == VALUES
    assert read_all(manifest).columns["path"] == [str(root / name) for name in NAMES]


@settings(max_examples=60)
@given(st.lists(st.text("ab,;\t|\"' \n", max_size=6), min_size=1, max_size=5), st.sampled_from(",;\t|"), st.booleans())
def test_any_text_survives_any_dialect(root, notes, delimiter, path_first):
    rows = [["path", "note"], *(["a/1.jpg", note] for note in notes)]
    text = rewritten([row if path_first else row[::-1] for row in rows], delimiter=delimiter)
    assert values(saved(root, text)) == {"note": [note.strip() or None for note in notes]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("file,label\na/1.jpg,1\n", "no header 'path'.*'file,label'.*path_header="),
        ("a/1.jpg,1\npath,label\nb/é.jpg,1\n", "Line 1 .* header is below it"),
        ("a/1,1\npath,label\nb/é,1\n", "Line 1 .* header is below it"),
        ("a/1.jpg,1,2\n", "which of its 3 columns .* label_header="),
        ("a/1.jpg 1\nb/é.jpg\n", "Line 2 .* 1 cells for 2"),
        ("path,Label,label\na/1.jpg,1,2\n", "'label' twice"),
        ("path,label\n\na/1.jpg,1,5\n", "Line 3 .* 3 cells for 2"),
        ("path,label\na/1.jpg,1\nb/é.j", "Line 3 .* 1 cells for 2"),
        ('path,note\na/1.jpg,"x\nb/é.jpg,y\n', "Line 2 .* quote"),
        ('path\tnote\na/1.jpg\t"x\nb/é.jpg\ta nail of 5"\n', "Line 2 .* takes in the rows up to line 3"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_is_named(root, text, message):
    with pytest.raises(ValueError, match=message):
        open_source(saved(root, text))


@pytest.mark.parametrize(
    ("cells", "given", "labels", "classes"),
    [
        (["3", "-1", "10"], None, [3, -1, 10], None),
        (["0.5", "2"], None, [0.5, 2.0], None),
        (["01", "10", "02"], None, [0, 2, 1], ["01", "02", "10"]),
        (["é", "e\u0301", "a"], None, [1, 1, 0], ["a", "é"]),
        (["dog"], ["cat", "dog"], [1], ["cat", "dog"]),
        (["1.0", "0"], ["cat", "dog"], [1, 0], ["cat", "dog"]),
        (["1", "2"], ["1", "2", "3"], [0, 1], ["1", "2", "3"]),
        (["a", "A", "7"], ["7", "A", "a"], [2, 1, 0], ["7", "A", "a"]),
        (["", ""], None, None, None),
        (["NA", ""], None, None, None),
        (["NA", "EU"], ["EU", "NA"], [1, 0], ["EU", "NA"]),
        (["hot dog", "dog", "tench, Tinca"], None, [1, 0, 2], ["dog", "hot dog", "tench, Tinca"]),
        (["1.200", "0.5"], None, [1.2, 0.5], None),
        (["[0, 1, 1]", "[1, 0, 0]"], ["a", "b", "c"], [[0, 1, 1], [1, 0, 0]], ["a", "b", "c"]),
        (["[0.5, 1]", "[1, 0]"], None, [[0.5, 1.0], [1.0, 0.0]], None),
        (["[3]", "[]", "[1, 2]"], None, [[3], [], [1, 2]], None),
    ],
)
def test_labels(root, tmp_path, cells, given, labels, classes):
    assert repr(values(column(root, cells), classes=given).get("label")) == repr(labels)
    assert open_source(column(root, cells), classes=given).classes == classes
    packed = pack(column(root, cells), tmp_path, classes=given)
    assert repr(values(packed).get("label")) == repr(labels) and storage.describe(packed)["classes"] == classes
    assert type(read_all(packed).columns.get("label")) is type(
        read_all(root / "list.csv", classes=given).columns.get("label")
    )


@pytest.mark.parametrize(
    ("cells", "given", "message"),
    [
        (["1", ""], None, "Line 3 .* Give the row a label"),
        (["cat", "#N/A"], None, "Line 3 .* Give the row a label"),
        (["1", "unsure"], None, "Line 3 .*'unsure'.* look like numbers"),
        (["cat", "NA"], None, "Line 3 .*'NA'.* missing value.* classes="),
        (["cat", "null"], ["cat"], "Line 3 .* missing value"),
        (["800", "1.200"], None, "Line 3 .* decimals or thousands"),
        (["masks/1.png"], None, "Line 2 .* names a file.*Mask"),
        (["cat", "list.csv"], None, "Line 3 .* names a file"),
        (["[0 1 1]"], None, "Line 2 .* several labels"),
        (["[0, 1]", "cat"], None, "Line 2 .* several labels"),
        (["['cat', 'dog']"], None, "Line 2 .* several labels"),
        (["cat|dog"], None, "Line 2 .* several labels"),
        (["cat", "cat, dog"], None, "Line 3 .* several labels"),
        (["cat", "dog", "cat dog"], None, "Line 4 .* several labels"),
        (["0,5", "1,5"], None, "Line 2 .*'0,5'.* as in 1234.5"),
        (["cat", "dog", "Cat"], None, "Line 4 .*'Cat'.*'cat'.* Spell them alike"),
        (["cat", "dog", "cat\0"], None, "Spell them alike"),
        (["cat", "dog", "\x1b[32mcat\x1b[0m"], None, "Spell them alike"),
        (["07", "7"], None, "Spell them alike"),
        (["cat", "cow"], ["cat", "dog"], "not in classes=: 'cow'"),
        (["0", "1"], ["1", "2"], "not in classes=: '0'"),
        (["0", "2"], ["cat", "dog"], "Line 3 .* only the numbers 0 to 1"),
    ],
)
def test_doubtful_labels_are_refused(root, cells, given, message):
    with pytest.raises(ValueError, match=message):
        open_source(column(root, cells), classes=given)


def test_other_columns_lose_nothing(root):
    long = "1234567890123456789012"
    assert values(column(root, [long, "1"], "id")) == {"id": [long, "1"]}
    assert values(column(root, ["1", "", "3"], "age")) == {"age": [1, None, 3]}
    assert values(column(root, ["1", "NA", "#N/A"], "age")) == {"age": [1, None, None]}
    assert values(column(root, ["EU", "NA"], "region")) == {"region": ["EU", "NA"]}
    with pytest.warns(UserWarning, match="Line 3 .*'1,5'.* stays text"):
        assert values(column(root, ["1", "1,5"], "age")) == {"age": ["1", "1,5"]}
    assert values(column(root, [long[:17], "1e5"], "id")) == {"id": [long[:17], "1e5"]}
    manifest = saved(root, ",File Name,Species,label,image,weight; kg\n0,a/1.jpg,cat,x,y,2\n")
    expected = {"label": [0], "column 1": [0], "csv_label": ["x"], "csv_image": ["y"], "weight; kg": [2]}
    assert values(manifest, path_header="file name", label_header="SPECIES") == expected
    with pytest.raises(ValueError, match="no header 'kind'"):
        values(manifest, path_header="file name", label_header="kind")
    with pytest.raises(ValueError, match="path_header= is for a CSV manifest"):
        open_source(root, path_header="file")


def test_missing_files_are_reported_together_or_skipped(root, tmp_path):
    manifest = saved(root, "path,label\nx.jpg,0\na/1.jpg,1\n\n,2\nb,3\n")
    for start in (open_source, lambda path: pack(path, tmp_path / "out")):
        with pytest.raises(FileNotFoundError, match=r"3 of the 4 .*'x.jpg' \(line 2\), '' \(line 5\), 'b' \(line 6\)"):
            start(manifest)
    assert not (tmp_path / "out").exists()
    assert values(manifest, on_error="skip") == values(pack(manifest, tmp_path / "out", on_error="skip"))
    assert values(tmp_path / "out") == {"label": [1]}


def test_the_command_and_a_second_image_column(root, tmp_path, capsys):
    manifest = saved(tmp_path, "File;Kind;depth\na/1.jpg;cat;b\\é.jpg\n")
    assert main(["pack", str(manifest), str(tmp_path / "out")]) == 1 and "--path-header" in capsys.readouterr().err
    flags = ["--path-header", "file", "--label-header", "kind", "--image-folder", str(root)]
    assert main(["pack", str(manifest), str(tmp_path / "out"), *flags]) == 0
    options = {"path_header": "file", "label_header": "kind", "image_folder": root}
    assert contents(tmp_path / "out") == contents(pack(manifest, tmp_path / "same", **options))
    both = pack(manifest, tmp_path / "both", columns=["image", "depth"], **options)
    assert bytes(read_all(both, columns=["depth"]).images["depth"].files[0]) == JPEGS[2]


def test_in_an_object_store(s3):
    listed = CLEAN.replace("a/", "../a/").replace("b/", "../b/").encode()
    for name, data in [*zip(NAMES, JPEGS, strict=True), ("lists/all.csv", listed), ("lists/bad.csv", CLEAN.encode())]:
        system, inner = locate(s3(name))
        with system.open_output_stream(inner) as file:
            file.write(data)
    assert [bytes(file) for file in read_all(s3("lists/all.csv")).images["image"].files] == JPEGS
    system, inner = locate(s3("ids.txt"))
    with system.open_output_stream(inner) as file:
        file.write(b"1 cat\n")
    assert bytes(read_all(s3("ids.txt")).images["image"].files[0]) == JPEGS[0]
    with pytest.raises(FileNotFoundError, match="3 of the 3") as refusal:
        open_source(s3("lists/bad.csv"))
    assert "secret" not in str(refusal.value)


def test_the_loader_passes_its_options_on(root, tmp_path):
    manifest = saved(tmp_path, "file,kind\ngone.jpg,cat\na/1.jpg,dog\n")
    options = {"path_header": "file", "label_header": "kind", "image_folder": root, "on_error": "skip"}
    assert [batch["label"].tolist() for batch in Loader(manifest, batch_size=2, **options)] == [[1]]


def test_a_point_that_may_mark_thousands_makes_no_number(root):
    for text in ("path;count\na/1.jpg;1.200\na/1.jpg;800\n", 'path,count,kg\na/1.jpg,1.200,"0,5"\na/1.jpg,800,1\n'):
        with pytest.warns(UserWarning) as caught:
            assert values(saved(root, text))["count"] == ["1.200", "800"]
        assert "Line 2" in str(caught[0].message) and "decimals or thousands" in str(caught[0].message)
    for text in ("path,count\na/1.jpg,1.200\n", "path;count;kg\na/1.jpg;1.200;0.5\n"):
        assert values(saved(root, text))["count"] == [1.2]


def test_labels_may_be_masks(root, tmp_path):
    mask = np.arange(24 * 32, dtype=np.uint8).reshape(24, 32)
    (tmp_path / "mask.png").write_bytes(encoded(mask, "PNG"))
    manifest, targets = saved(tmp_path, f"path,label\n{root}/a/1.jpg,mask.png\n"), {"label": Mask()}
    for source in (manifest, pack(manifest, tmp_path / "out", targets=targets)):
        (batch,) = Loader(source, v2.RandomHorizontalFlip(1), batch_size=1, targets=targets)
        np.testing.assert_array_equal(batch["label"][0], mask[:, ::-1])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a/1.jpg 3\nb/2 x.jpg  0\n", {}, {"label": [3, 0]}),
        ("a/1.jpg hot dog\r\n\r\nb/2 x.jpg\tcat\r\n", {}, {"label": [1, 0]}),
        ("a/1.jpg\nb/2 x.jpg\n", {}, {}),
        ("a/1,3\nb/2 x,0\n", {}, {"label": [3, 0]}),
        ("a/1.jpg\tx\t3\nb/2 x.jpg\ty\t0\n", {"label_header": "column 3"}, {"label": [3, 0], "column 2": ["x", "y"]}),
        ("id,label\n1,3\n2 x,0\n", {"path_header": "id"}, {"label": [3, 0]}),
        ("path\nA/1.JPG\n2 x.jpg\n", {}, {}),
        ("path\nC:\\Users\\me\\a\\1.jpg\n/content/drive/b/2 x.jpg\n", {}, {}),
        ("path,note\na/1.jpg," + "x" * 200_000 + "\nb/2 x.jpg,y\n", {}, {"note": ["x" * 200_000, "y"]}),
    ],
    ids=range(9),
)
def test_lists_without_headers_and_loose_names(root, tmp_path, text, options, expected):
    manifest, limit = saved(root, text, "list.txt"), csv.field_size_limit()
    for source, chosen in ((manifest, options), (pack(manifest, tmp_path, **options), {})):
        assert values(source, **chosen) == expected
        assert [bytes(file) for file in read_all(source, **chosen).images["image"].files] == JPEGS[:2]
    assert csv.field_size_limit() == limit


def test_a_loose_name_is_never_the_wrong_file(tmp_path):
    for name in ("a.jpg", "masks/a.jpg", "masks/b.jpg", "one/c.jpg", "two/c.png", "d.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(JPEGS[0])
    with pytest.raises(ValueError, match=r"'c' fits several .*'one/c\.jpg', 'two/c\.png'.* image_folder="):
        open_source(saved(tmp_path, "path\nc\n"), on_error="skip")
    for names, missing in (("a.jpg b.jpg", 1), ("a b", 1), ("cat/d.jpg dog/d.jpg", 2), ("two/d.png three/c.jpg", 2)):
        with pytest.raises(FileNotFoundError, match=f"{missing} of the 2"):
            open_source(saved(tmp_path, "\n".join(["path", *names.split()])))

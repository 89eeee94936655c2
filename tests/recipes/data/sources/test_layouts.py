import pytest

from fulgurite.recipes.data.sources.layouts import find_images, find_splits, require_classes
from fulgurite.recipes.errors import UserError

from ..folders import write_image, write_lfs_pointer, write_people

NAMES = ["Doe, Jo/a 1.png", "Zoë/b.JPG", "x/c.png"]


def entries(files):
    return [(files.name(index), files.class_names[files.labels[index]]) for index in range(len(files))]


def test_folders_with_strays_links_and_nesting(tmp_path, caplog):
    for name in [
        "李/1.JPG",
        "bo/2.webp",
        "bo/film/1.pgm",
        "bo/._2.jpg",
        ".git/a.png",
        "__MACOSX/a.png",
        "x.png",
    ]:
        write_image(tmp_path / name)
    for name in ["bo/Thumbs.db", "bo/.DS_Store", "bo/3.mov", "bo/2.CR2", "notes.txt"]:
        (tmp_path / name).touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "bo" / "loop").symlink_to(tmp_path)
    (tmp_path / "al").symlink_to(tmp_path / "李")
    with caplog.at_level("INFO"):
        files = find_images(tmp_path)
    assert entries(files) == [
        ("al/1.JPG", "al"),
        ("bo/2.webp", "bo"),
        ("bo/film/1.pgm", "bo"),
        ("李/1.JPG", "李"),
    ]
    assert "1 .cr2 with a copy in another format, 1 .mov, 1 in no class's folder" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "Doe, Jo/a 1.png 10\nZoë/b.JPG 1\nx/c.png 2",
        "\ufeffDoe, Jo\\a 1.png\t10\r\n\r\nZoë\\b.JPG\t1\r\nx\\c.png\t2\r\n",
        'Our faces,\n,\npath,label\n"Doe, Jo/a 1.png",10.0\nZoë/b.JPG,01\n,\nx/c.png,2E+00,\n',
        '# old.png 3\n"Doe, Jo/a 1.png";"10"\nZoë/b.JPG ; 1\nx/c.png;2\nx/c.png;2\n',
        '10;Doe, Jo/a 1.png\n"1";"Zoë/b.JPG"\n2;x/c.png',
        "Our faces\n10 Doe, Jo/a 1.png\n1 Zoë/b.JPG\n2 x/c.png",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    write_image(tmp_path / NAMES[0])
    (tmp_path / "list.txt").write_bytes(text.encode())
    files = find_images(tmp_path / "list.txt")
    assert [files.name(index) for index in range(len(files))] == NAMES
    assert files.class_names == ["1", "2", "10"]
    assert files.labels.tolist() == [2, 0, 1]


def test_labels_may_be_names(tmp_path):
    write_image(tmp_path / "a.png")
    (tmp_path / "list.csv").write_text('a.png,Jo Doe\nb.png,"Roe, Al"\n')
    assert entries(find_images(tmp_path / "list.csv")) == [("a.png", "Jo Doe"), ("b.png", "Roe, Al")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a.png 1\nb.png\n", "line 2.*\n.*label"),
        (b"a.png 1\nb 2\n", "line 2"),
        (b"a.png 1\n2 b.png\n", "line 2.*\n.*then its label"),
        (b"1 a.png\nb.png 2\n", "line 2.*\n.*one order"),
        (b"a.png\n", "line 1"),
        (b"1 a.png\n2 b.png\n3 c.png\n", "count the lines"),
        (b"7,al,a.png\n", "need a header"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "git lfs pull"),
        (b"a.png 1.5\n", "whole number"),
        (b"a.png -1\n", "whole number"),
        (b"a.png 1 0.9\n", "need a header"),
        (b"a.png,al,2020\n", "need a header"),
        (b"a.png 1\na.png 2\n", "line 2.*\nAn earlier line"),
        (b"path label\nb.png 1\n", "line 2.*\n.*Paths start at"),
        (b"a.png 1\n" + b"x" * 5000, "over 2,000 characters"),
        ("é.png 1".encode("cp1252"), "UTF-8"),
        ("a.png 1".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_bad_lists(tmp_path, data, message):
    write_image(tmp_path / "a.png")
    (tmp_path / "list.txt").write_bytes(data)
    with pytest.raises(UserError, match=message):
        find_images(tmp_path / "list.txt")


def test_labels_of_several_words_may_come_first(tmp_path):
    for name in ("a.png", "b c.png"):
        write_image(tmp_path / name)
    (tmp_path / "list.csv").write_text('"Roe, Al",a.png\nJo Doe,b c.png\nJo Doe,not here.png\n')
    found = entries(find_images(tmp_path / "list.csv"))
    assert found == [("a.png", "Roe, Al"), ("b c.png", "Jo Doe"), ("not here.png", "Jo Doe")]


def test_a_lists_spellings_are_one_class_and_folders_are_not(tmp_path):
    write_people(tmp_path, {"Zo\xeb": 1, "zoe\u0308": 1})
    write_image(tmp_path / "0.png")
    rows = ["0.png Tea", "0.png tea", "1.png tea", "2.png tea", "3.png cr\xe8me", "4.png cre\u0300me"]
    (file := tmp_path / "list.txt").write_text("\n".join(rows), encoding="utf-8")
    files = find_images(file)
    assert (files.class_names, files.labels.tolist()) == (["cr\xe8me", "tea"], [1, 1, 1, 0, 0])
    assert find_images(file, known=["Tea", "tea"]).class_names == ["Tea", "cr\xe8me", "tea"]
    assert len(find_images(tmp_path).class_names) == 2


def test_no_kind_of_image_is_left_out_of_the_listing(tmp_path):
    names = [
        f"al/{n}.{suffix}" for n, suffix in enumerate(["avif", "HEIC", "jxl", "nef", "dcm", "jp2", "svg"])
    ]
    (tmp_path / "al").mkdir()
    for name in names:
        (tmp_path / name).touch()
    assert entries(find_images(tmp_path)) == [(name, "al") for name in names]


def test_split_folders_are_told_from_people_of_that_name(tmp_path):
    people = write_people(tmp_path / "people", {"Val": 1, "train": 1})
    assert find_splits(people) == (people, None)
    for part in ("Train", "val", "test"):
        write_people(tmp_path / part, {"al": 1})
    assert find_splits(tmp_path) == (tmp_path / "Train", tmp_path / "val")


def test_a_root_one_level_off_is_explained(tmp_path):
    write_people(tmp_path / "faces", {"al": 1, "bo": 1})
    with pytest.raises(UserError, match=r"Did you mean .*faces\?"):
        require_classes(find_images(tmp_path), tmp_path)
    with pytest.raises(UserError, match="no labelled images"):
        require_classes(find_images(tmp_path / "faces/al"), tmp_path / "faces/al")


def test_split_folders_of_unlabelled_images_are_not_two_classes(tmp_path):
    write_people(tmp_path, {"Train": 3, "test": 2})
    with pytest.raises(UserError, match="have no labels"):
        require_classes(find_images(find_splits(tmp_path)[0]), tmp_path)


def write_folders(root, folders):
    for folder in folders.split():
        write_image(root / folder / "1.png")


@pytest.mark.parametrize(
    "folders",
    [
        "bus/a bus/b car/a car/b train/a train/b",
        "bus/a car/b train/c train/d train/e",
        "bus car train/steam train/diesel",
        "bus train train/steam",
        "al/film bo/film Val/film",
    ],
)
def test_a_class_may_have_a_splits_name_and_subfolders(tmp_path, folders):
    write_folders(tmp_path, folders)
    assert find_splits(tmp_path) == (tmp_path, None)
    assert len(find_images(tmp_path)) == len(folders.split())


@pytest.mark.parametrize("beside", ["unlabeled", "query/a gallery/a", "test_images", "a b"])
def test_folders_beside_a_split_are_said_to_be_left_out(tmp_path, caplog, beside):
    write_folders(tmp_path, f"train/a train/b {beside}")
    with caplog.at_level("INFO"):
        assert find_splits(tmp_path) == (tmp_path / "train", None)
    assert "only train/" in caplog.text


@pytest.mark.parametrize(
    "folders",
    [
        "bus train/steam train/diesel",
        "al bo test/cy test/di",
        "lfw/al web/bo " + " ".join(f"train/{n}" for n in range(9)),
    ],
)
def test_a_folder_that_could_be_a_class_or_a_split_is_asked_about(tmp_path, folders):
    write_folders(tmp_path, folders)
    with pytest.raises(UserError, match="could be a split"):
        find_splits(tmp_path)


@pytest.mark.parametrize("name", ["train.rec", "train.idx"])
def test_records_that_git_lfs_has_not_fetched(tmp_path, name):
    (tmp_path / "train.rec").touch()
    write_lfs_pointer(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}.*git lfs pull"):
        find_images(tmp_path)


def test_a_list_in_another_form_is_refused_and_not_echoed_as_titles(tmp_path, caplog):
    (tmp_path / "list.txt").write_text("".join(f"cat/photo{number} 0\n" for number in range(500)))
    with caplog.at_level("INFO"), pytest.raises(UserError, match=r"line 11: .*\n.*suffix"):
        find_images(tmp_path / "list.txt")
    assert len(caplog.records) == 10


@pytest.mark.parametrize(("stored", "typed"), [("Zo\xeb", "Zoe\u0308"), ("Zoe\u0308", "Zo\xeb")])
def test_a_list_finds_accents_however_they_are_stored(tmp_path, stored, typed):
    write_image(tmp_path / stored / "1.jpg")
    (tmp_path / "list.txt").write_text(f'{typed}/1.jpg,"50 Cent"\n', encoding="utf-8")
    assert entries(find_images(tmp_path / "list.txt")) == [(f"{stored}/1.jpg", "50 Cent")]


@pytest.mark.parametrize(
    "line", ["41\t7.000000\tal b/1.jpg", "1\tal b/1.jpg\t7"], ids=["im2rec", "insightface"]
)
def test_lst_files(tmp_path, line):
    write_image(tmp_path / "al b" / "1.jpg")
    (tmp_path / "train.lst").write_text(line)
    assert entries(find_images(tmp_path / "train.lst")) == [("al b/1.jpg", "7")]


def test_market_names_give_identities_and_its_root_gives_none(tmp_path):
    for name in ("query/0002_c1.jpg", *(f"bounding_box_train/{who}_c1s1_04.jpg" for who in ("0002", "-1"))):
        write_image(tmp_path / name)
    assert entries(find_images(tmp_path / "bounding_box_train")) == [("0002_c1s1_04.jpg", "2")]
    with pytest.raises(UserError, match=r"data\.query and data\.gallery"):
        require_classes(find_images(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("name", "cure"), [("ms1m/train.rec", "mean .*ms1m"), ("meta/ijbc_face_tid_mid.txt", "ijb=")]
)
def test_a_root_of_another_kind_is_recognised(tmp_path, name, cure):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=cure):
        require_classes(find_images(tmp_path), tmp_path)

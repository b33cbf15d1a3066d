"""The three label formats, their layouts, and what is wrong with real files."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from yolomods import UserError
from yolomods.data.discover import read_dataset

ROW = "1 0.25 0.5 0.3 0.4\n"
BOX = [20, 30, 80, 70]  # ROW in a picture of 200 x 100


def write(files):
    for name, content in files.items():
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (200, 100)).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path("data")


def voc(*objects, size=(200, 100)):
    body = "".join(
        f"<object><name>{name}</name>{extra}<bndbox><xmin>{box[0]}</xmin><ymin>{box[1]}</ymin>"
        f"<xmax>{box[2]}</xmax><ymax>{box[3]}</ymax></bndbox></object>"
        for name, box, extra in objects
    )
    sizes = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>stale</filename>{sizes}{body}</annotation>"


def coco(file_name="a.jpg", categories=({"id": 3, "name": "cat"}, {"id": 10, "name": "dog"}), **changes):
    annotation = {"id": 0, "image_id": "7", "category_id": 10, "bbox": [20, 30, 60, 40], **changes}
    image = {"id": 7, "file_name": file_name, "width": 200, "height": 100}
    return json.dumps({"images": [image], "annotations": [annotation], "categories": categories})


def yolo(label=ROW, description="train: images\nnames: [cat, dog]"):
    return {"images/a.jpg": None, "labels/a.txt": label, "data.yaml": description}


DOG, CAT = voc(("dog", BOX, "")), voc(("cat", BOX, ""))
CLASSES = {"classes.txt": "cat\ndog\n"}
LAYOUTS = {
    "yolo": yolo(),
    "roboflow": {
        "train/images/a.jpg": None,
        "train/labels/a.txt": ROW,
        "data.yaml": "train: ../train/images\ntest: ../test/images\nnc: 2\nnames: ['cat', 'dog']",
    },
    "ultralytics": {
        "set/images/train/a.webp.JPG": None,
        "set/labels/train/a.webp.txt": ROW,
        "pets.yml": "path: set\ntrain: [images\\train]\ntest:\nnames:\n  1: dog\n  0: cat",
    },
    "list": {**yolo(description="train: train.txt\nnames: [cat, dog]"), "train.txt": "./images/a.jpg\n\n"},
    "wrapped": {f"export/{name}": content for name, content in yolo().items()},
    "no description": {"images/train/土豆 1.png": None, "labels/train/土豆 1.txt": ROW, **CLASSES},
    "side by side": {"Train/a.jpg": None, "Train/a.txt": ROW, "Train/._a.jpg": b"\0", "Train/classes.txt": "cat\ndog"},
    "with leftovers": {
        **{"train/images/a.jpg": None, "train/labels/a.txt": ROW, "notes.json": '{"categories": []}', **CLASSES},
        **{f"old/{name}": content for name, content in yolo("").items()},
    },
    "coco in one folder": {"test/a.jpg": None, "train.json": coco(), "test.json": coco(category_id=3)},
    "vocdevkit": {
        "VOC/JPEGImages/a.jpg": None,
        "VOC/JPEGImages/b.jpg": None,
        "VOC/SegmentationClass/a.png": None,
        "VOC/Annotations/a.xml": DOG,
        "VOC/Annotations/b.xml": CAT,
        "VOC/ImageSets/Main/train.txt": "a\n",
        "VOC/ImageSets/Main/val.txt": "b\n",
        "VOC/ImageSets/Main/dog_train.txt": "a 1\n",
    },
    "labelimg": {"train/a.jpg": None, "train/a.xml": DOG, "valid/a.jpg": None, "valid/a.xml": CAT},
    "voc by kind": {"images/train/a.jpg": None, "xml/train/a.xml": DOG, "images/val/a.jpg": None, "xml/val/a.xml": CAT},
    "coco": {
        "train2017/a.jpg": None,
        "val2017/a.jpg": None,
        "annotations/instances_train2017.json": coco(),
        "annotations/instances_val2017.json": coco(category_id=3),
        "annotations/person_keypoints_train2017.json": coco(),
    },
    "roboflow coco": {
        "train/a.jpg": None,
        "train/_annotations.coco.json": coco(
            categories=[
                {"id": 0, "name": "cat", "supercategory": "none"},
                {"id": 3, "name": "cat", "supercategory": "cat"},
                {"id": 10, "name": "dog", "supercategory": "cat"},
            ]
        ),
    },
}


def assert_one_dog(dataset):
    assert list(dataset.class_names) == ["cat", "dog"]
    split = dataset.split("train")
    assert len(split) == 1 and split.objects.labels.tolist() == [1]
    np.testing.assert_allclose(split.truth(0).boxes, [BOX], atol=1e-3)
    assert split.objects.areas.tolist() == pytest.approx([2400])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_data_and_is_left_untouched(layout):
    root = write(LAYOUTS[layout])
    before = sorted(root.rglob("*"))
    dataset = read_dataset(root)
    assert_one_dog(dataset)
    assert "val" not in str(dataset.split("train").paths[0].relative_to(root.absolute()))
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("layout", ["list", "vocdevkit", "side by side", "coco"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(layout, encoding):
    files = LAYOUTS[layout]
    saved = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in files.items() if isinstance(text, str)}
    assert_one_dog(read_dataset(write({**files, **saved})))


@pytest.mark.parametrize(
    "label",
    [
        "\n 1.0\t0.25  0.5 0.3 0.4 \n\n",
        "1,0.25,0.5,0.3,0.4",
        "1, 0.25, 0.5, 0.3, 0.4",
        "1 0,25 0,5 0,3 0,4",
        "1;0,25;0,5;0,3;0,4",
        ROW + ROW,
        "1 2.5e-1 .5 0.3 0.4 # checked",
        "1 0.1 0.3 0.4 0.3 0.2 0.7",
    ],
)
def test_rows_as_people_write_them(label):
    assert_one_dog(read_dataset(write(yolo(label))))


@pytest.mark.parametrize("seed", range(3))
def test_random_boxes_survive_each_format(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, (150, 60), (20, 2))
    sides = rng.uniform(1, 40, (20, 2))
    boxes = np.concatenate((corners, corners + sides), 1)
    rows = np.concatenate((corners + sides / 2, sides), 1) / ((200, 100) * 2)
    document = json.loads(coco())
    document["annotations"] = [
        {"image_id": 7, "category_id": 3, "bbox": [*c, *s]} for c, s in zip(corners, sides, strict=True)
    ]
    root = write(
        {
            "a.jpg": None,
            "a.txt": "\n".join("0 " + " ".join(map(str, row)) for row in rows),
            "a.xml": voc(*(("cat", box, "") for box in boxes)),
            "labels.json": json.dumps(document),
        }
    )
    for data_format in ("yolo", "voc", "coco"):
        np.testing.assert_allclose(read_dataset(root, data_format).split("all").objects.boxes, boxes, atol=1e-3)


def test_names_stay_text():
    dataset = read_dataset(write(yolo(description="train: images\nnames: [no, on, 010, 1e-3]")))
    assert dataset.class_names == ["no", "on", "010", "1e-3"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": None, "a.txt": "0 0.5 0.5 0.1 0.1", "classes.TXT": " cafe\u0301 "},
        yolo("", "train: images\nnames: [' cafe\u0301 ']"),
        {"a.jpg": None, "a.xml": voc((" cafe\u0301 ", BOX, ""))},
        {"e\u0301.jpg": None, "a.json": coco("\u00e9.jpg", [{"id": 10, "name": " cafe\u0301 "}])},
    ],
)
def test_invisible_differences_in_names_are_removed(files):
    assert read_dataset(write(files)).class_names == ["caf\u00e9"]


def test_every_change_is_counted():
    files = yolo("0 0.9 0.5 0.4 0.2\n0 0.5 0.5 0 0.2")
    files |= {"images/empty.jpg": None, "labels/empty.txt": "", "images/bare.jpg": None, "labels/orphan.txt": ROW}
    dataset = read_dataset(write(files))
    split = dataset.split("train")
    assert len(split) == 3
    np.testing.assert_allclose(split.objects.boxes, [[140, 40, 200, 60]])
    assert {kind.split()[1]: [Path(p).name for p in places] for kind, places in dataset.notes.places.items()} == {
        "clipped": ["a.txt, line 1"],
        "left": ["a.txt, line 2"],
        "with": ["bare.jpg"],
        "files": ["orphan.txt"],
    }


def test_voc_marks_and_oddities():
    objects = [
        ("a", [x, 0, 9, 9], f"<difficult>{mark}</difficult>") for x, mark in enumerate(("1", "0", "Unspecified"))
    ]
    text = '<?xml version="1.0" encoding="GBK"?>' + voc(*objects, ("蚜虫", BOX, ""), size=(0, 0))
    dataset = read_dataset(write({"a.jpg": None, "a.xml": text.encode("gbk")}))
    assert dataset.class_names == ["a", "蚜虫"]
    assert dataset.split("all").objects.ignored.tolist() == [True, False, False, False]


def test_coco_keeps_its_ids_crowds_and_areas():
    root = write({"images/a.jpg": None, "annotations/train.json": coco("C:\\set\\a.jpg", iscrowd=1, area=900)})
    dataset = read_dataset(root / "annotations/train.json")
    split = dataset.split("train")
    assert (split.source_ids, dataset.category_ids) == ([7], [3, 10])
    assert (split.objects.ignored.tolist(), split.objects.areas.tolist()) == ([True], [900])


def test_a_missing_split_is_an_error_only_when_it_is_asked_for():
    dataset = read_dataset(write(yolo(description="train: images\nval: ../valid/images\nnames: [cat, dog]")))
    assert_one_dog(dataset)
    with pytest.raises(UserError, match="valid/images', which does not exist"):
        dataset.split("valid")
    with pytest.raises(UserError, match="no split 'train2'"):
        dataset.split("train2")


def test_a_split_without_labels_says_so():
    dataset = read_dataset(write({**LAYOUTS["no description"], "images/val/a.jpg": None, "xml/val/a.txt": ROW}))
    with pytest.raises(UserError, match="'val' has no labels"):
        dataset.split("val")


def test_one_splits_own_folder_names_it():
    root = write({"valid/images/a.jpg": None, "valid/labels/a.txt": ROW})
    assert list(read_dataset(root / "valid").splits) == ["val"]


def test_linked_folders_are_followed_once():
    root = write({"../store/a.jpg": None, "train/labels/a.txt": ROW, **CLASSES})
    (root / "train/images").symlink_to(Path("store").absolute())
    (root / "train/loop").symlink_to(root.absolute())
    assert_one_dog(read_dataset(root))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (yolo("\n0.5 0.5 0.5 0.1 0.1"), "a.txt, line 2: the class must be a whole number"),
        (yolo("2 0.5 0.5 0.1 0.1"), "class 2 has no name"),
        (yolo("0 0.5 0.5 0.1 0.1 0.93"), "confidence"),
        (yolo("0 50 50 20 20"), "fractions"),
        (yolo("0 nan 0.5 0.1 0.1"), "not finite"),
        (yolo("0 0.5 0.5 -0.1 0.1"), "negative"),
        (yolo("0,0,5,0,5,0,1,0,1"), "separators or decimal marks"),
        (yolo("dog 0.5 0.5 0.1 0.1"), "expected numbers"),
        (yolo(b"0 \xff\xfe"), "UTF-8"),
        ({**yolo(), "images/a.png": None}, "share one label file"),
        ({**yolo(), "images/a.jpg": b"not a picture"}, "Cannot read the picture"),
        (yolo(description="train: images\nnc: 3\nnames: [a, b]"), "'nc' is 3"),
        (yolo(description="train: images\nnames: {0: a, 0: b}"), "'0' is there 2 times"),
        (yolo(description="train: images\nnames: {1: a, 2: b}"), "count from 0"),
        (yolo(description='train: "C:\\Users"\nnames: [a]'), "single quotes"),
        (yolo(description="train: pictures\nnames: [a, b]"), "Tried: .*pictures"),
        (yolo(description="train: images\nnames: [a, b]\nkpt_shape: [2, 2]"), "keypoints"),
        ({"train/a.jpg": None, "val.json": coco("val/a.jpg")}, "'val/a.jpg', which is not in"),
        ({"train/a.jpg": None, "val/b.jpg": None, "val.json": coco()}, "'a.jpg', which is not in"),
        ({"a.jpg": None}, "has any labels"),
        ({"notes.txt": ""}, "no pictures"),
        ({"a.jpg": None, "a.txt": ROW, "a.xml": DOG}, "yolo labels .* and voc labels .* --data-format"),
        ({"a.jpg": None, "a.xml": DOG[:-9]}, "not valid XML"),
        ({"a.jpg": None, "a.xml": voc(("dog", [1, 2, "", 4], ""))}, "<xmax>"),
        ({"a.jpg": None, "a.xml": voc(("dog", BOX, ""), size=(100, 200))}, "EXIF"),
        ({"a.jpg": None, "a.xml": voc(("dog", BOX, ""), size=(400, 200))}, "resized"),
        ({"a.jpg": None, "x.json": coco()[:-30]}, "not a valid COCO file"),
        ({"a.jpg": None, "x.json": coco("b.jpg")}, "'b.jpg', which is not in"),
        ({"a.jpg": None, "x.json": coco(category_id=4)}, "no category with the id 4"),
        ({"a.jpg": None, "x.json": coco(bbox=[1, 2, 3])}, "four finite numbers"),
    ],
)
def test_faults_are_named(files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write(files))

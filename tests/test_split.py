"""Dividing data, by the command and on training's own initiative."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import quiet_trainer, tiny_model
from PIL import Image, ImageOps
from written import DOG, found, names, read_sound, scene, scenes, write

from yolomods import UserError
from yolomods.cli.main import main
from yolomods.cli.split import split
from yolomods.cli.train import train
from yolomods.cli.val import val
from yolomods.training import DetectionDataModule, DetectionModule, SaveWeights


def members(data):
    return {name: names(each) for name, each in read_sound(data).splits.items()}


def sizes(data):
    return [len(each) for each in members(data).values()]


def test_a_division_is_seeded_exact_and_balanced():
    rng = np.random.default_rng(0)
    for seed in range(200):
        labels = [3] if seed < 3 else rng.choice(3, rng.integers(5), p=[0.75, 0.2, 0.05])
        scenes(".", [seed], "".join(f"{label} 0.{place + 2} 0.5 0.1 0.1\n" for place, label in enumerate(labels)))
    before = sorted(Path("data").rglob("*"))
    first, again, other = (members(split("data", seed=seed)) for seed in (0, 0, 1))
    assert first == again != other and sorted(Path("data").rglob("*")) == before
    assert sorted(path.name for path in Path("runs/split").iterdir()) == [
        "data.yaml",
        "test.txt",
        "train.txt",
        "val.txt",
    ]
    assert sizes("runs/split") == [160, 20, 20] and len(set().union(*first.values())) == 200
    counts = np.array([np.bincount(each.objects.labels) for each in read_sound("runs/split").splits.values()])
    assert counts[:, 3].tolist() == [1, 1, 1]
    np.testing.assert_allclose(counts[1:, :3], [counts.sum(0)[:3] / 10] * 2, atol=2, rtol=0.1)
    assert main(["split", "--data", "data", "--ratios", "3:1", "--out", "two"]) == 0 and sizes("two") == [150, 50]


@pytest.mark.parametrize("seed", range(3))
def test_copies_and_siblings_stay_together(seed):
    for number in range(15):
        versions = {"": scene(number), " small": scene(number).resize((120, 90)), " flip": ImageOps.flip(scene(number))}
        if number % 2:
            versions = {f"_jpg.rf.{angle:06}": scene(number).rotate(angle) for angle in (0, 20, 40)}
        write(
            {
                f"{number:02}{name}.{suffix}": each
                for name, picture in versions.items()
                for suffix, each in (("jpg", picture), ("txt", "0 .5 .5 .2 .2"))
            }
        )
    divided = members(split("data", ratios=[3, 1, 1], seed=seed))
    assert [(len(each), len({name[:2] for name in each})) for each in divided.values()] == [(27, 9), (9, 3), (9, 3)]


def test_a_fixed_camera_can_still_be_divided():
    rng = np.random.default_rng(0)
    for number in range(20):
        frame = Image.fromarray((scene(0) + rng.normal(0, 3, (150, 200, 3))).clip(0, 255).astype(np.uint8))
        write({f"{number}.jpg": frame, f"{number}.txt": "0 .5 .5 .2 .2"})
    assert sizes(split("data")) == [16, 2, 2]


def test_a_description_moves_with_its_data_and_holds_any_name():
    stems = ["蚜虫 1", "e\u0301", "#a", "=1+1, b", os.fsdecode("蚜虫".encode("gbk"))]
    write(
        {
            f"{stem}.{suffix}": each
            for n, stem in enumerate(stems)
            for suffix, each in (("jpg", scene(n, (200, 100))), ("xml", DOG))
        }
    )
    before = members(split("data", out="project/split"))
    Path("moved").mkdir()
    for name in ("data", "project"):
        shutil.move(name, "moved")
    for file in Path("moved/project/split").iterdir():
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert members("moved/project/split") == before and sum(map(len, before.values())) == 5

    Path("moved/data", before["val"][0]).rename("moved/data/new.jpg")
    with pytest.raises(UserError, match=r"val\.txt, line 1: .* has no picture"):
        read_sound("moved/project/split")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratios": [1]}, "such as 8 1 1"),
        ({"ratios": [8, 0, 2]}, "such as 8 1 1"),
        ({}, "2 distinct"),
        ({"out": "data/s"}, "inside"),
    ],
)
def test_what_cannot_be_divided_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        split(scenes(".", [1, 2]), **options)
    assert not Path("runs").exists()


def test_training_divides_as_the_command_does_and_val_finds_the_record():
    scenes(".", range(20))
    tiny_model(1).save("tiny.safetensors")
    run = train("data", weights="tiny.safetensors", epochs=1, imgsz=64, seed=5)
    assert members(run / "split") == members(split("data")) and sizes(run / "split") == [16, 2, 2]
    assert json.loads((run / "metrics.json").read_text())["protocol"]["training"]["pictures"] == 16
    assert val(run / "best.safetensors", "data", split="test").images == 2
    with pytest.raises(UserError, match="--split all"):
        val("tiny.safetensors", "data")
    scenes(".", [30])
    assert train(resume=run) == run


def test_a_trainer_script_divides_only_what_it_must():
    scenes("train", range(18))
    scenes("test", [20])
    shutil.copy("data/test/20.jpg", "data/train/0.jpg")

    def fit(**options):
        data, module = DetectionDataModule("data", imgsz=64), DetectionModule(tiny_model(1))
        trainer = quiet_trainer(max_epochs=1, **options)
        trainer.fit(module, datamodule=data)
        trainer.test(module, datamodule=data, verbose=False)
        assert module.scores.images == 1 and found(data.dataset.findings) == {"LEAK": ["0.jpg"]}
        return [len(each) for each in data.dataset.splits.values()]

    assert fit(limit_val_batches=0) == [17, 1]
    assert fit(callbacks=[SaveWeights("run")]) == [15, 2, 1] and sizes("run/split") == [16, 2, 1]

"""Two CPU processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import two_processes
from helpers import PRESETS, same_weights, tiny_model

from yolomods import load_model
from yolomods.data.discover import read_dataset
from yolomods.evaluation.evaluate import evaluate


@pytest.fixture(scope="module")
def results(tmp_path_factory, shapes):
    folder = tmp_path_factory.mktemp("distributed")
    subprocess.run([sys.executable, two_processes.__file__, shapes], cwd=folder, check=True, timeout=600)
    return folder


@pytest.mark.parametrize("name", PRESETS)
def test_the_trainer_script_leaves_one_model_on_every_rank(results, name):
    shared, first, second = (load_model(results / f"{name}{rank}.safetensors") for rank in ("", "-0", "-1"))
    assert same_weights(first, second) and same_weights(shared, first)
    assert (shared.class_names, shared.imgsz) == (["disc", "square", "triangle"], 96)
    assert shared.nodes["stem"].norm.num_batches_tracked == 2


def test_the_step_does_not_depend_on_how_the_batch_is_divided(results):
    alone = two_processes.one_step(devices=1)
    assert not same_weights(alone, tiny_model())
    torch.testing.assert_close(load_model(results / "step.safetensors").state_dict(), alone.state_dict())


def test_an_odd_number_of_pictures_is_scored_once_each(results, shapes):
    alone = evaluate(load_model(results / "tiny.safetensors"), read_dataset(shapes)).scores
    assert alone.map > 0
    for rank in (0, 1):
        together = torch.load(results / f"scores-{rank}.pt", weights_only=True)
        assert (together["images"], together["map"]) == pytest.approx((5, alone.map))


def test_the_train_command(shapes):
    tiny_model().save("tiny.safetensors")
    options = [
        "--data",
        shapes,
        "--weights",
        "tiny.safetensors",
        "--epochs",
        "2",
        "--imgsz",
        "64",
        "--device",
        "cpu",
        "cpu",
    ]
    subprocess.run([sys.executable, "-m", "yolomods", "train", *options], check=True, timeout=600)
    assert [path.name for path in Path("runs").iterdir()] == ["train"]
    assert '"devices": 2' in Path("runs/train/metrics.json").read_text()

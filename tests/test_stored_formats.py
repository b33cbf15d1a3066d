"""Files written by earlier releases, from generated data. Every later release must open them: never regenerate one."""

import json
import shutil
from pathlib import Path

import torch

from yolomods import load_model
from yolomods.cli.train import train

FIXTURES = Path(__file__).parent / "fixtures"


def test_weights_version_1_with_every_layer():
    model = load_model(FIXTURES / "weights-1/model.safetensors")
    expected = json.loads((FIXTURES / "weights-1/expected.json").read_text())
    boxes, scores = model.decode(model(torch.linspace(0, 900, 3 * 64 * 64).sin().abs().view(1, 3, 64, 64)))
    torch.testing.assert_close(boxes[0, ::8], torch.tensor(expected["boxes"]), rtol=1e-3, atol=1e-2)
    torch.testing.assert_close(scores[0, ::8], torch.tensor(expected["scores"]), rtol=1e-3, atol=0)
    assert (model.class_names, model.imgsz) == (["disc", "蚜虫"], 64)


def test_checkpoint_and_config_version_1_resume(shapes):
    shutil.copytree(FIXTURES / "run-1", "run")
    Path("data").symlink_to(shapes)
    train(resume="run")
    assert [row.split(",")[0] for row in Path("run/history.csv").read_text().splitlines()] == ["epoch", "1", "2"]
    assert load_model("run/last.safetensors").nodes["stem"].norm.num_batches_tracked == 6

"""Parameter counts and costs against the published figures and the specification's."""

import pytest
import torch
from helpers import BIN_CONSTANTS, count
from torch.utils.flop_counter import FlopCounterMode

from yolomods import build_model
from yolomods import layers as L
from yolomods.layers.folding import fold_layers

LAYER_COUNTS = [
    (L.Conv, (16, 32, 3), 4_672, 4_640),
    (L.C2f, (64, 64, 2), 49_664, 49_408),
    (L.SPPF, (256, 256), 164_608, 164_224),
    (L.Rep, (32, 32), 10_432, 9_248),
    (L.Rep, (64, 32), 20_608, 18_464),
    (L.RCSOSA, (64, 64, 2), 88_712, 79_560),
    (L.RCSOSA, (256, 256, 1), 1_328_928, 606_880),
    (L.TFE, ((64, 64, 64),), 12_672, 12_480),
    (L.SSFF, ((64, 128, 256),), 29_120, 28_864),
    (L.SSFF, ((64, 128, 256), "lean"), 33_344, 33_024),
    (L.CPAM, ((64, 64),), 779, 775),
    (L.SDI, ((64, 64),), 75_076, 75_076),
    (L.SDI, ((64, 64), "lean"), 73_856, 73_856),
    (L.SE, (64,), 512, 512),
    (L.SENetV2, (64,), 2_048, 2_048),
    (L.ECA, (64,), 3, 3),
    (L.ECA, (128,), 5, 5),
    (L.CBAM, (64,), 610, 610),
    (L.DAT, (64, 7), 20_736, 20_736),
    (L.DynamicConv, (16, 32), 18_712, 18_648),
    (L.DynamicConv, (128, 256), 1_185_444, 1_184_932),
    (L.SAC, (32, 32), 20_641, 20_641),
    (L.GSConv, (64, 64, 3), 19_360, 19_296),
    (L.GSBottleneck, (32,), 7_136, 7_040),
    (L.VoVGSCSP, (192, 64, 1), 23_776, 23_552),
    (L.EMA, (64,), 176, 176),
    (L.EMA, (256,), 2_624, 2_624),
]
PAPER_A = ["tfe", "ssff", "sdi"]
NETWORK_COUNTS = [
    ("yolov8n", [], 80, 3_157_200, 3_151_904, 8.744),
    ("yolov8n", [], 7, 3_012_213, 3_007_013, 8.089),
    ("yolov8n", [], 5, 3_011_823, 3_006_623, 8.087),
    ("yolov8s", [], 80, 11_166_560, 11_156_544, 28.603),
    ("yolov8m", [], 80, 25_902_640, 25_886_080, 78.937),
    ("yolov8l", [], 80, 43_691_520, 43_668_288, 165.149),
    ("yolov8x", [], 80, 68_229_648, 68_200_608, 257.804),
    ("rss-yolov8n", [], 7, 4_537_252, 3_754_144, 11.564),
    ("rss-lean-yolov8n", [], 7, 3_396_160, 3_390_252, 8.968),
    ("potato-yolov8n", [], 5, 4_144_081, 4_138_449, 8.181),
    ("potato-yolov8n", ["gsconv"], 5, 4_054_321, 4_048_689, 8.067),
    ("yolov8n", ["tfe"], 7, 3_085_813, 3_079_653, 8.613),
    ("yolov8n", [*PAPER_A, "se(branches=1)"], 7, 3_451_976, 3_445_556, 9.230),
    ("yolov8n", [*PAPER_A, "dat"], 7, 3_548_488, 3_542_068, 9.469),
    ("yolov8n", [*PAPER_A, "cbam"], 7, 3_452_270, 3_445_850, 9.232),
    ("yolov8n", [*PAPER_A, "eca"], 7, 3_449_299, 3_442_879, 9.230),
]


@pytest.mark.parametrize(("layer", "args", "parameters", "deployed"), LAYER_COUNTS)
def test_layer(layer, args, parameters, deployed):
    module = layer(*args)
    assert count(module) == parameters
    fold_layers(module)
    assert count(module) == deployed


@pytest.mark.parametrize(("name", "mods", "classes", "parameters", "deployed", "gflops"), NETWORK_COUNTS)
def test_network(name, mods, classes, parameters, deployed, gflops):
    model = build_model(name, classes, mods=mods).eval()
    assert count(model) + BIN_CONSTANTS == parameters
    assert count(model.fused()) + BIN_CONSTANTS == deployed
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.to("meta")(torch.empty(1, 3, 640, 640, device="meta"))
    assert counter.get_total_flops() / 1e9 == pytest.approx(gflops, abs=0.01)

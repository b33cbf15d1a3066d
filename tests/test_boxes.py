import pytest
import torch
from torchvision import ops

from yolomods import UserError
from yolomods.boxes import Letterbox, complete_iou, suppress


def random_boxes(count):
    corners = torch.rand(count, 2) * 100
    return torch.cat((corners, corners + 1 + torch.rand(count, 2) * 60), 1)


def test_ciou_is_finite_for_flat_and_equal_boxes():
    a = torch.tensor([[5.0, 5, 5, 5], [0, 3, 9, 3], [3, 0, 3, 9], [1, 1, 8, 8]], requires_grad=True)
    for b in (a.detach(), torch.tensor([1.0, 1, 8, 8])):
        overlap = complete_iou(a, b)
        assert overlap.isfinite().all() and torch.autograd.grad(overlap.sum(), a)[0].isfinite().all()


def test_a_letterbox_is_centred():
    assert Letterbox.fit(200, 100, 64).to_canvas(torch.tensor([[0.0, 0, 200, 100]])).tolist() == [[0, 16, 64, 48]]


@pytest.mark.parametrize("seed", range(20))
def test_a_letterbox_undoes_itself(seed):
    torch.manual_seed(seed)
    width, height = torch.randint(1, 4000, (2,)).tolist()
    place = Letterbox.fit(width, height, 320)
    boxes = torch.rand(9, 4).double() * torch.tensor([width, height] * 2)
    torch.testing.assert_close(place.to_source(place.to_canvas(boxes)), boxes)
    assert place.to_source(torch.tensor([[-9.0, -9, 330, 330]])).tolist() == [[0, 0, width, height]]


@pytest.mark.parametrize("multi_label", [False, True])
def test_suppression_matches_the_greedy_rule(multi_label):
    torch.manual_seed(0)
    boxes, scores = random_boxes(60) - 50, torch.rand(60, 3)
    candidates = [
        (float(scores[anchor, label]), anchor, label)
        for anchor in range(60)
        for label in (range(3) if multi_label else [int(scores[anchor].argmax())])
    ]
    overlaps, kept = ops.box_iou(boxes, boxes), []
    for score, anchor, label in sorted(candidates, reverse=True):
        if score > 0.4 and all(label != other or overlaps[anchor, rival] <= 0.3 for _, rival, other in kept):
            kept.append((score, anchor, label))

    found = suppress(boxes, scores, conf=0.4, iou=0.3, multi_label=multi_label)
    assert list(zip(found["scores"].tolist(), found["labels"].tolist(), strict=True)) == [(s, c) for s, _, c in kept]
    assert torch.equal(found["boxes"], boxes[[anchor for _, anchor, _ in kept]])
    assert torch.equal(
        suppress(boxes, scores, conf=0.4, iou=0.3, multi_label=multi_label, max_det=5)["boxes"], found["boxes"][:5]
    )


def test_nan_does_not_pass_for_an_empty_picture():
    with pytest.raises(UserError, match="not finite"):
        suppress(random_boxes(2), torch.full((2, 1), torch.nan), conf=0.25, iou=0.7)

# Paper A's other detectors, each against its network.
metric: map50
options: {recipe: classic}
variants:
  rss-yolov8n: {model: rss-yolov8n}
  yolov8n: {model: yolov8n}
  yolov5n: {model: yolov5n}
  yolov7-tiny: {model: yolov7-tiny}
  yolov10n: {model: yolov10n}
  faster-rcnn: {model: faster-rcnn}

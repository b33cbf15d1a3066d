# Paper B's other detectors, each against its network.
metric: map50
options: {recipe: classic}
variants:
  potato-yolov8n: {model: potato-yolov8n}
  yolov8n: {model: yolov8n}
  yolov5n: {model: yolov5n}
  yolov10n: {model: yolov10n}
  ssd: {model: ssd}
  faster-rcnn: {model: faster-rcnn}

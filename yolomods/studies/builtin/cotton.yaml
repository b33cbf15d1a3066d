# Paper A's ablation, and its network as drawn and as counted.
metric: map50
options: {model: yolov8n, recipe: classic}
cumulative: [tfe, ssff, sdi, se]
variants:
  rss-yolov8n: {model: rss-yolov8n}
  rss-lean-yolov8n: {model: rss-lean-yolov8n}

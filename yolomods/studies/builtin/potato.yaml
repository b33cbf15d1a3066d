# Paper B's ablation.
metric: map50
options: {model: yolov8n, recipe: classic}
cumulative: [dynamic-conv, sac, slim-neck, ema]

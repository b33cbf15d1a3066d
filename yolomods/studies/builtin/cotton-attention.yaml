# Paper A's comparison of attention layers, each against its choice.
metric: map50
options: {model: yolov8n, recipe: classic, mods: [tfe, ssff, sdi]}
variants:
  SENetV2: {mods: [se]}
  DAT: {mods: [dat]}
  CBAM: {mods: [cbam]}
  ECA: {mods: [eca]}

# A small MODUS that turns the built-in scenes' modalities into one another, with no download.
family: modus

model:
  language: {width: 96, layers: 3, heads: 2, kv_heads: 2, mlp_width: 192, vocabulary: 1}
  vision: {width: 48, layers: 2, heads: 3, mlp_width: 96, patch_size: 6, grid: 4, select_layer: -1}
  latents: {patch_size: 4, grid: 64}
  interpolate_positions: true  # neighbouring patches get positions that are easier to tell apart
  coordinate_bins: 24
  registry: null
  modalities:
    caption: {kind: text}
    depth: {kind: image}
    edges: {kind: image}
    seg: {kind: image, format: masks, column: det_seg}
    det: {kind: codebook, format: grounding, column: grounding}
    objects: {kind: codebook, format: detections, column: coco_det, codes: 3}
    mosaic: {kind: codebook, codes: 8, length: 9}

encoders:
  vae: null

images:
  latents: {max_side: 24, min_side: 16}
  vit: {max_side: 24, min_side: 12}
  vit_condition: {max_side: 24, min_side: 12}

dropout: {vit: 0.1, latents: 0.1}

flow:
  shift: 3

text:
  weight: 0.25

data:
  sources:
    - &scenes {path: "builtin:modalities", holdout: 0.02, target: depth, conditions: [rgb], weight: 3}
    - {<<: *scenes, target: det, weight: 4}
    - {<<: *scenes, target: seg, weight: 1}
    - {<<: *scenes, target: edges, weight: 1}
    - {<<: *scenes, target: objects, weight: 1}
    - {<<: *scenes, target: mosaic, weight: 1}
    - {<<: *scenes, target: caption, conditions: [rgb, depth], weight: 2}
    - {<<: *scenes, target: rgb, conditions: [caption, depth, edges, mosaic], weight: 3}
  workers: 1

tasks:
  max_conditions: 2

train:
  steps: 2000
  batch_size: 16

optimizer:
  lr: 2e-3

schedule:
  kind: cosine
  warmup_steps: 20
  start: 0.05
  floor: 0.05

ema:
  decay: 0.98

checkpoint:
  every: 500

log:
  every: 50

validation:
  every: 500
  generated: 8
  decoders: {mosaic: "ds_train.data.sources.builtin.scene_modalities:mosaic_colors"}

sample:
  every: 500
  steps: 8
  guidance: 1
  image_guidance: 1
  max_tokens: 60
  prompts:
    - {image: "builtin:modalities/5000", targets: [depth, caption]}
    - {image: "builtin:modalities/5001", targets: [edges]}
    - {image: "builtin:modalities/5002", targets: [objects]}
    - {image: "builtin:modalities/5002", targets: [mosaic]}
    - {text: a red circle on white, targets: [rgb]}

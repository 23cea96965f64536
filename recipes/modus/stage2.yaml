# MODUS's second published stage: every target equally, without instructions.
extends: modus/stage1

model:
  init_from: runs/modus-stage1

tasks:
  target_instructions: false

data:
  sources:
    - {path: "data/vlm/*.parquet", task: answer, weight: 1}
    - &rows {path: "data/any2any/*.parquet", target: rgb, weight: 1}
    - {<<: *rows, target: caption}
    - {<<: *rows, target: depth}
    - {<<: *rows, target: normal}
    - {<<: *rows, target: det}
    - {<<: *rows, target: seg}
    - {<<: *rows, target: canny}
    - {<<: *rows, target: dino}
    - {<<: *rows, target: dinolocal}
    - {<<: *rows, target: clip}
    - {<<: *rows, target: imagebind}
    - {<<: *rows, target: imagebindlocal}
    - {<<: *rows, target: cocodet}
    - {<<: *rows, target: samseg}
    - {<<: *rows, target: samedge}

train:
  steps: 20000

# A small LLaDA-o that draws, edits and answers about the built-in scenes, with no download.
extends: bagel/tiny
family: llada_o

text:
  fill: 16  # or the number of masks would give these short answers away

sample:
  block_size: 16

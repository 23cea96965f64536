# A small LLaDA-o that generates, edits and answers about the built-in scenes, with no download.
extends: bagel/tiny
family: llada_o

sample:
  block_size: 16

# MODUS's 16 modalities. Their order is their number, and the order in which their tokens get ids.
text: {kind: text}
caption: {kind: text, spare_markers: true}
rgb: {kind: image}
depth:
  kind: image
  spare_markers: true
  latent_mean: [0.288, -1.011, -0.547, -0.018, 0.125, 1.568, -1.766, 1.144,
                0.066, -0.586, -0.262, 0.044, -1.401, -0.355, -0.236, 1.041]
  latent_std: [0.453, 2.055, 0.397, 0.348, 0.403, 0.477, 1.645, 1.245,
               0.403, 1.107, 0.735, 0.810, 1.490, 1.512, 1.115, 1.347]
normal:
  kind: image
  spare_markers: true
  latent_mean: [1.110, 0.759, -0.463, 0.446, -0.461, 0.506, 0.513, -0.832,
                1.152, -1.097, 0.292, 0.388, 0.414, -1.341, -0.760, -0.141]
  latent_std: [0.658, 0.602, 1.214, 0.644, 0.656, 0.599, 0.570, 0.441,
               0.809, 1.217, 0.794, 0.695, 0.531, 1.288, 1.022, 0.533]
det: {kind: codebook, format: grounding, column: grounding, label: grounding, codes: 100, code_name: score}
seg: {kind: image, format: masks, column: det_seg, tokens_after: cocodet}
canny: {kind: image, tokens_after: cocodet}
dino: {kind: codebook, column: dino_global, codes: 8192, length: 16}
dinolocal: {kind: codebook, column: dino, codes: 8192, length: 1024}
clip: {kind: codebook, column: clip448, codes: 8192, length: 784}
imagebind: {kind: codebook, column: imagebind_global, codes: 8192, length: 16}
imagebindlocal: {kind: codebook, column: imagebind, codes: 8192, length: 1024}
cocodet: {kind: codebook, format: detections, column: coco_det, codes: 91, code_name: coco_cls}
samseg: {kind: image, column: sam_seg}
samedge: {kind: image, column: sam_edge}

# Handwritten digits of 8 x 8 pixels. It needs no download.
data: {name: digits}
engine: {kind: edge}
budget: {seconds: 10}

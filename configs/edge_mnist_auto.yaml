# MNIST under the default preset, which uses the image's shape.
data: {name: mnist}
split: {test: 0.1}
engine: {kind: edge}
budget: {seconds: 60}

# The EDGE paper's second experiment (trees, forests and boosting), on a house's energy use.
# For a test on later rows, add --set data.time=date --set split.kind=time
data:
  name: energy
  drop: [rv1, rv2]  # noise that the authors added
  bins: [10, 117, 224, 331, 438, 545, 652, 759, 866, 973, 1080]  # ten equal widths
split: {kind: random, test: 0.1, validation: 0.1}
repeats: 10
engine:
  kind: edge
  preset: paper

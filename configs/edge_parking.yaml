# The EDGE paper's second experiment (trees, forests and boosting), on evorun's own simulated
# car park. For a test on later rows, add --set data.time=time --set split.kind=time
data:
  name: parking
  bins: [0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 100]
split: {kind: random, test: 0.1, validation: 0.1}
repeats: 10
engine:
  kind: edge
  preset: paper

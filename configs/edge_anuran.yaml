# The EDGE paper's second experiment (trees, forests and boosting), on frog calls.
# Shuffled rows put one frog on both sides of the split. For unheard recordings, add
# --set data.group=RecordID --set split.kind=group
data: {name: anuran}
split: {kind: random, test: 0.1, validation: 0.1}
repeats: 10
engine:
  kind: edge
  preset: paper

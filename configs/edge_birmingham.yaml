# The EDGE paper's protocol, on real car parks.
data:
  name: parking_birmingham
  bins: [0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 100]
split: {kind: random, test: 0.1, validation: 0.1}
engine:
  kind: edge
  preset: paper

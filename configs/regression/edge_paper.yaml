data: {name: digits}
repeats: 3
engine:
  kind: edge
  preset: paper
  reservoir:
    - model: decision_tree
      space: {max_depth: [8, 12, null], max_features: [sqrt, 0.3], criterion: [gini, entropy]}
expect: {accuracy: {min: 0.91}, gain_best: {min: 4}}

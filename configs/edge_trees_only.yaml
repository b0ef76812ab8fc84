# The EDGE paper's first experiment (decision trees only), on MNIST.
data: {name: mnist}
split: {kind: random, test: 0.1, validation: 0.1}
engine:
  kind: edge
  preset: paper
  reservoir:
    - model: decision_tree
      space:
        max_depth: [5, 10, 20, null]
        criterion: [gini, entropy]
        max_features: [sqrt, 0.3]
        splitter: [best, random]

# The static graph DGE-3: a tree and a forest feed a boosting sink.
data: {name: anuran}
split: {kind: random, test: 0.1, validation: 0.1}
repeats: 10
engine:
  kind: edge
  preset: paper
  graph:
    nodes:
      tree: {model: decision_tree, settings: {max_depth: 20, min_samples_leaf: 5}}
      forest: {model: random_forest, settings: {n_estimators: 50, max_depth: null}}
      boosting:
        model: gradient_boosting
        settings: {n_estimators: 150, learning_rate: 0.2, max_depth: 6, max_features: 0.2, max_bins: 63}
    edges: [[tree, boosting], [forest, boosting]]

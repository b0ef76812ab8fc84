# The static graph DGE-5: two trees each feed two forests, which feed a boosting sink.
data: {name: anuran}
split: {kind: random, test: 0.1, validation: 0.1}
repeats: 10
engine:
  kind: edge
  preset: paper
  graph:
    nodes:
      tree1: {model: decision_tree, settings: {max_depth: 20, min_samples_leaf: 5}}
      tree2: {model: decision_tree, settings: {max_depth: 10, min_samples_leaf: 1}}
      forest1: {model: random_forest, settings: {n_estimators: 50, max_depth: null}}
      forest2: {model: random_forest, settings: {n_estimators: 20, max_depth: 10}}
      boosting:
        model: gradient_boosting
        settings: {n_estimators: 150, learning_rate: 0.2, max_depth: 6, max_features: 0.2, max_bins: 63}
    edges:
      - [tree1, forest1]
      - [tree1, forest2]
      - [tree2, forest1]
      - [tree2, forest2]
      - [forest1, boosting]
      - [forest2, boosting]

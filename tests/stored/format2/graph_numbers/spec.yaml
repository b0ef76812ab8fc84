data:
  name: null
  path: ../../mixed.csv
  sheet: null
  header: null
  target: y
  task: regression
  drop: [grade, sold]
  columns: {}
  decimal: null
  date_format: null
  timezone: null
  missing: null
  bins: null
  positive: null
  weight: null
  image: null
  test_path: null
  group: null
  time: null
  series: null
  resample: null
  aggregate: mean
  lags: null
  steps: null
  horizon: 1
  season: null
  known_ahead: []
engine:
  kind: edge
  preset: auto
  reservoir: null
  graph:
    nodes:
      n0:
        model: knn
        settings: {prepare: relevance}
      n1:
        model: kernel_ridge
        settings: {prepare: metric}
      n2:
        model: svm
        settings: {prepare: range}
      n3:
        model: mlp
        settings: {width: 6, epochs: 3, prepare: steps}
      n4:
        model: gradient_boosting
        settings: {n_estimators: 8, max_leaf_nodes: 4, min_samples_leaf: 5, prepare: pairs}
      n5:
        model: decision_tree
        settings: {max_depth: 3, screen: 3}
      n6:
        model: extra_trees
        settings: {n_estimators: 4, max_depth: 3}
      n7:
        model: random_forest
        settings: {n_estimators: 4, max_depth: 3, prepare: raw}
      n8:
        model: neural_tree
        settings: {generations: 2, max_nodes: 9}
      n9:
        model: sparse_linear
        settings: {}
      n10:
        model: linear
        settings: {prepare: rank}
      n11:
        model: linear
        settings: {prepare: pca}
      n12:
        model: single_index
        settings: {}
      n13:
        model: linear
        settings: {target: log}
      n14:
        model: gradient_boosting
        settings: {n_estimators: 8, max_leaf_nodes: 4, min_samples_leaf: 5, target: poisson}
      n15:
        model: gradient_boosting
        settings:
          n_estimators: 8
          max_leaf_nodes: 4
          min_samples_leaf: 5
          learns_from:
          - {model: linear, carries: residual}
          - model: neural_tree
            settings: {generations: 2}
            carries: units
    edges:
    - [n0, n15]
    - [n1, n15]
    - [n2, n15]
    - [n3, n15]
    - [n4, n15]
    - [n5, n15]
    - [n6, n15]
    - [n7, n15]
    - [n8, n15]
    - [n9, n15]
    - [n10, n15]
    - [n11, n15]
    - [n12, n15]
    - [n13, n15]
    - [n14, n15]
  pool_size: null
  folds: 2
  population: 6
  generations: 1
  elite: 2
  fresh: 0
  tournament: 3
  crossover_rate: 0.2
  mutations: [delete_edge, add_edge, delete_node, add_node, swap_nodes, merge_nodes, split_node, switch_pooling,
    replace_model]
  motifs: false
  cycles: 0
  trust_ratio: 1.0
  schedule: null
  min_trust: 0.0
  shrinkage: 1.0
  node_penalty: 0.25
  max_nodes: 32
  max_cost: null
  require: []
  forbid: []
  pretrained: null
  work: null
split: {kind: random, test: 0.2, validation: null, selection: null, end: null, folds: null, fixed: false}
seed: 0
metric: rmse
quantile: null
threshold: null
costs: null
level: 0.9
refit: null
repeats: 1
budget: {seconds: null}
sweep: {}
expect: {}

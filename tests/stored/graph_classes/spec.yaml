data:
  name: null
  path: ../mixed.csv
  sheet: null
  target: grade
  task: classification
  drop: [y, sold]
  columns: {note: text}
  decimal: null
  date_format: null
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
        model: linear
        settings: {prepare: steps}
      n1:
        model: discriminant
        settings: {prepare: rank, screen: 4}
      n2:
        model: svm
        settings: {prepare: whiten, screen: 5}
      n3:
        model: gradient_boosting
        settings: {n_estimators: 3, min_samples_leaf: 3}
      n4:
        model: extra_trees
        settings: {n_estimators: 2, max_depth: 3}
      n5:
        model: knn
        settings: {prepare: metric, screen: 4}
      n6:
        model: kernel_ridge
        settings: {prepare: relevance, screen: 4}
      n7:
        model: mlp
        settings: {width: 3, prepare: range}
      n8:
        model: neural_tree
        settings: {generations: 1, max_nodes: 8}
    edges:
    - [n1, n0]
    - [n2, n0]
    - [n3, n0]
    - [n4, n0]
    - [n5, n0]
    - [n6, n0]
    - [n7, n0]
    - [n8, n0]
  pool_size: null
  folds: 1
  population: 6
  generations: 1
  elite: 2
  fresh: 0
  tournament: 3
  crossover_rate: 0.2
  mutations: [delete_edge, add_edge, delete_node, add_node, swap_nodes, merge_nodes, split_node, switch_pooling,
    replace_model]
  trust_ratio: 1.0
  schedule: null
  min_trust: 0.0
  shrinkage: 1.0
  node_penalty: 0.0
  max_nodes: 32
  max_cost: null
  require: []
  forbid: []
  work: null
split: {kind: random, test: 0.2, validation: null, selection: null, end: null, fixed: false}
seed: 0
repeats: 1
budget: {seconds: null}
metric: f1
refit: false
sweep: {}
expect: {}

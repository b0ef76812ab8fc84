data:
  name: null
  path: ../data.csv
  sheet: null
  target: y
  task: regression
  drop: []
  columns: {}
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
  reservoir:
  - model: linear
    settings: {}
    space: {}
  - model: knn
    settings: {}
    space: {}
  - model: svm
    settings: {}
    space: {}
  - model: kernel_ridge
    settings: {}
    space: {}
  - model: mlp
    settings: {width: 4}
    space: {}
  - model: gradient_boosting
    settings: {n_estimators: 3}
    space: {}
  - model: random_forest
    settings: {n_estimators: 3}
    space: {}
  - model: neural_tree
    settings: {generations: 1}
    space: {}
  graph: null
  pool_size: null
  folds: 1
  population: 6
  generations: 0
  elite: 2
  fresh: 0
  tournament: 3
  crossover_rate: 0.2
  mutations: [delete_edge, add_edge, delete_node, add_node, swap_nodes, merge_nodes, split_node, switch_pooling,
    replace_model]
  trust_ratio: 1.0
  schedule: null
  min_trust: 0.02
  shrinkage: 1.0
  node_penalty: 0.25
  max_nodes: 32
  max_cost: null
  require: [linear, knn, svm, kernel_ridge, mlp, gradient_boosting, random_forest, neural_tree]
  forbid: []
  work: null
split: {kind: random, test: 0.2, validation: null, selection: null, end: null, fixed: false}
seed: 0
repeats: 1
budget: {seconds: null}
metric: rmse
refit: false
sweep: {}
expect: {}

data:
  name: null
  path: ../mixed.csv
  sheet: null
  target: y
  task: regression
  drop: [grade, sold, note, when, price]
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
  reservoir: null
  graph:
    nodes:
      n0:
        model: sklearn.linear_model.Ridge
        settings: {}
      n1:
        model: sklearn.tree.ExtraTreeRegressor
        settings: {max_depth: 3}
      n2:
        model: edge
        settings: {pool_size: 1}
      n3:
        model: neural_tree
        settings: {generations: 1, max_nodes: 8}
    edges:
    - [n1, n0]
    - [n2, n0]
    - [n3, n0]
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
metric: rmse
refit: false
sweep: {}
expect: {}

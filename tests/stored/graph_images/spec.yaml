data:
  name: null
  path: ../images.csv
  sheet: null
  target: y
  task: classification
  drop: []
  columns: {}
  decimal: null
  date_format: null
  bins: null
  positive: null
  weight: null
  image: [4, 4]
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
        settings: {prepare: pca}
      n1:
        model: svm
        settings: {prepare: gradients}
      n2:
        model: mlp
        settings: {width: 2}
    edges:
    - [n1, n0]
    - [n2, n0]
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
metric: log_loss
refit: false
sweep: {}
expect: {}

data:
  name: null
  path: ../sales.csv
  sheet: null
  encoding: null
  header: null
  header_rows: null
  target: y
  task: regression
  drop: []
  columns: {}
  decimal: null
  date_format: null
  timezone: null
  missing: null
  bins: null
  positive: null
  weight: null
  monotone: {}
  sigma: null
  units: {}
  exposure: null
  image: null
  test_path: null
  group: null
  time: day
  series: [store, item]
  hierarchy: [store, item]
  resample: null
  aggregate: mean
  lags: auto
  steps: 4
  horizon: 1
  season: null
  known_ahead: [price, promo]
  holidays: DE
  static: [aisle]
  mask: out
engine:
  kind: edge
  preset: auto
  reservoir: null
  graph:
    nodes:
      n0:
        model: smoothing
        settings: {}
      n1:
        model: linear
        settings: {}
      n2:
        model: gradient_boosting
        settings: {n_estimators: 6, max_leaf_nodes: 4, min_samples_leaf: 5}
    edges:
    - [n0, n2]
    - [n1, n2]
  pool_size: null
  folds: null
  feature_search: true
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
  min_trust: 0.02
  shrinkage: 1.0
  node_penalty: 0.25
  max_nodes: 32
  max_cost: null
  require: []
  forbid: []
  pretrained: null
  work: null
split: {kind: time, test: 52.0, validation: null, selection: null, end: null, folds: null, fixed: false}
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

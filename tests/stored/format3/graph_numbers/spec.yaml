data:
  name: null
  path: ../mixed.csv
  sheet: null
  encoding: null
  header: null
  header_rows: null
  target: y
  task: regression
  drop: [when, note, grade, years, claims, sold, city]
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
  time: null
  series: null
  hierarchy: null
  resample: null
  aggregate: mean
  lags: null
  steps: null
  horizon: 1
  season: null
  known_ahead: []
  holidays: null
  static: []
  mask: null
engine:
  kind: edge
  preset: auto
  reservoir: null
  graph:
    nodes:
      n0:
        model: gaussian_process
        settings: {}
      n1:
        model: single_index
        settings: {}
      n2:
        model: decision_tree
        settings:
          max_depth: 3
          prepare: raw
          categorical_features: [1]
      n3:
        model: edge
        settings: {pool_size: 1, generations: 1}
      n4:
        model: sklearn.linear_model.Ridge
        settings: {}
      n5:
        model: gradient_boosting
        settings:
          n_estimators: 6
          max_leaf_nodes: 4
          min_samples_leaf: 5
          learns_from:
          - {model: linear, carries: residual}
          - model: neural_tree
            settings: {generations: 2, max_nodes: 9}
            carries: units
    edges:
    - [n0, n5]
    - [n1, n5]
    - [n2, n5]
    - [n3, n5]
    - [n4, n5]
  pool_size: null
  folds: 2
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

data:
  name: null
  path: ../mixed.csv
  sheet: null
  encoding: null
  header: null
  header_rows: null
  target: grade
  task: classification
  drop: [y, years, claims, sold, city]
  columns: {note: text}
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
        model: knn
        settings: {prepare: relevance, screen: 3}
      n1:
        model: svm
        settings: {prepare: range, screen: 3}
      n2:
        model: mlp
        settings: {width: 4, layers: 1, epochs: 3, prepare: steps, screen: 3}
      n3:
        model: random_forest
        settings: {n_estimators: 3, max_depth: 3, prepare: raw}
      n4:
        model: sparse_linear
        settings: {}
      n5:
        model: linear
        settings: {prepare: rank, screen: 3}
      n6:
        model: discriminant
        settings: {prepare: whiten, screen: 3}
      n7:
        model: gradient_boosting
        settings: {n_estimators: 6, max_leaf_nodes: 4, min_samples_leaf: 5, prepare: pairs}
    edges:
    - [n0, n7]
    - [n1, n7]
    - [n2, n7]
    - [n3, n7]
    - [n4, n7]
    - [n5, n7]
    - [n6, n7]
  pool_size: null
  folds: 1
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
metric: log_loss
quantile: null
threshold: null
costs:
  high: {low: 5.0}
level: 0.9
refit: null
repeats: 1
budget: {seconds: null}
sweep: {}
expect: {}

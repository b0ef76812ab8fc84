data:
  name: null
  path: ../mixed.csv
  sheet: null
  target: grade
  task: classification
  drop: [y, sold, note, when, price]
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
      forest:
        model: sklearn.ensemble.RandomForestClassifier
        settings: {n_estimators: 2, max_depth: 2}
      boosting:
        model: sklearn.ensemble.GradientBoostingClassifier
        settings: {n_estimators: 1, max_depth: 2}
    edges:
    - [forest, boosting]
  pool_size: null
  folds: 1
  population: 6
  generations: 8
  elite: 2
  fresh: 0
  tournament: 3
  crossover_rate: 0.2
  mutations: [delete_edge, add_edge, delete_node, add_node, swap_nodes, merge_nodes, split_node, switch_pooling,
    replace_model]
  trust_ratio: 0.0
  schedule: null
  min_trust: 0.02
  shrinkage: 1.0
  node_penalty: 0.25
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

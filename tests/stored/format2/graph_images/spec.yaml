data:
  name: null
  path: ../../images.csv
  sheet: null
  header: null
  target: y
  task: classification
  drop: []
  columns: {}
  decimal: null
  date_format: null
  timezone: null
  missing: null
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
  steps: null
  horizon: 1
  season: null
  known_ahead: []
engine:
  kind: edge
  preset: paper
  reservoir: null
  graph:
    nodes:
      n0:
        model: linear
        settings: {prepare: gradients}
      n1:
        model: knn
        settings: {}
    edges:
    - [n0, n1]
  pool_size: 12
  folds: 1
  population: 20
  generations: 1
  elite: 2
  fresh: 2
  tournament: 3
  crossover_rate: 1.0
  mutations: [delete_edge, add_edge, delete_node, add_node, swap_nodes]
  motifs: false
  cycles: 0
  trust_ratio: 0.0
  schedule: null
  min_trust: 0.0
  shrinkage: 1.0
  node_penalty: 0.0
  max_nodes: 32
  max_cost: null
  require: []
  forbid: []
  pretrained: null
  work: null
split: {kind: random, test: 0.1, validation: null, selection: null, end: null, folds: null, fixed: false}
seed: 0
metric: accuracy
quantile: null
threshold: null
costs: null
level: 0.9
refit: null
repeats: 1
budget: {seconds: null}
sweep: {}
expect: {}

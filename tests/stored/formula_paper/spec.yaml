data:
  name: null
  path: ../mixed.csv
  sheet: null
  target: y
  task: classification
  drop: [grade, sold]
  columns: {note: text}
  decimal: null
  date_format: null
  bins: [0.0, 6.0, 8.0, 20.0]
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
  kind: tree
  preset: paper
  population: 12
  generations: 2
  max_nodes: 50
  max_weights: null
  squashes: [sigmoid, threshold]
  tuning_steps: 10
  size_penalty: 1.0
  parents: 0.2
  elite: 1
  crossover_rate: 0.9
  mutation_rate: 0.03
  initial_depth: 4
  initial_branching: 4
  pi_share: 0.5
  weight_limit: 10.0
  step_range: 2.0
  step_slope: 16.0
  max_complexity: null
  work: null
split: {kind: random, test: 0.2, validation: null, selection: null, end: null, fixed: false}
seed: 0
repeats: 1
budget: {seconds: null}
metric: log_loss
refit: false
sweep: {}
expect: {}

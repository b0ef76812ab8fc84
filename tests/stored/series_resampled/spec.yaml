data:
  name: null
  path: ../readings.csv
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
  time: time
  series: null
  resample: D
  aggregate: sum
  lags: auto
  horizon: 2
  season: null
  known_ahead: []
engine:
  kind: tree
  preset: auto
  population: 32
  generations: 6
  max_nodes: 14
  max_weights: null
  squashes: [tanh, bell]
  tuning_steps: 6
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
split: {kind: time, test: 0.2, validation: null, selection: null, end: null, fixed: false}
seed: 0
repeats: 1
budget: {seconds: null}
metric: rmse
refit: true
sweep: {}
expect: {}

data:
  name: null
  path: ../enzyme.csv
  sheet: null
  encoding: null
  header: null
  header_rows: null
  target: rate
  task: regression
  drop: []
  columns: {state: category}
  decimal: null
  date_format: null
  timezone: null
  missing: null
  bins: null
  positive: null
  weight: null
  monotone: {}
  sigma: error
  units: {conc: mol/l, rate: 1/s}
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
  kind: tree
  preset: auto
  population: 32
  generations: 2
  max_nodes: 50
  max_weights: null
  operators: null
  squashes: null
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
  template: Vmax * conc / (K + conc)
  per_group:
    state: [Vmax]
  noise: auto
  work: null
split: {kind: random, test: null, validation: null, selection: null, end: null, folds: null, fixed: false}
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

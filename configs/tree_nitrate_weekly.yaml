# The neural-tree paper's protocol (weekly, lag 4, two years to train, the third to test), on
# Raccoon River gauge 05482300. This is not the paper's river.
data: {name: raccoon, drop: [discharge], resample: W, lags: 4}
split: {test: 2018-01-01, end: 2019-01-01, validation: 0}
refit: false
engine: {kind: tree, preset: paper}

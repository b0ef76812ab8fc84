# Lag 4 on real Sangamon River nitrate of 2021-22. This is not the paper's series of 1970-72.
# It uses daily means, because its gaps leave too few weeks.
data: {name: sangamon, resample: D, lags: 4}
split: {test: 0.33}
engine: {kind: tree}

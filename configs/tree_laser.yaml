# The Santa Fe laser, one step ahead: its 1,000 values to train, and the next 1,000 to test.
data: {name: laser, lags: 8}
split: {end: 2000, test: 1000}
engine: {kind: tree}
budget: {seconds: 10}

# x(t+6) from x(t), x(t-6), x(t-12) and x(t-18), with 500 rows to train and 500 to test.
data: {name: mackey_glass, lags: [1, 7, 13, 19], horizon: 6}
split: {test: 500}
engine: {kind: tree}
budget: {seconds: 10}

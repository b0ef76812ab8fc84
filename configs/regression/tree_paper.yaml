data: {name: mackey_glass, lags: [1, 7, 13, 19], horizon: 6}
split: {test: 500}
engine: {kind: tree, preset: paper}
expect: {rmse: {max: 0.1}}

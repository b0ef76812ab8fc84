# A date, 80 levels, units, prices, blanks and a text. The date matters less than the levels or the
# text, and without it the RMSE is 126. The linear baseline has 97.
data: {path: ../../docs/examples/flats.csv, target: rent}
engine: {kind: edge, pool_size: 8}
expect: {rmse: {max: 88}, coverage: {min: 0.84, max: 0.96}}

# rate = 250 * a * sqrt(b) * exp(-1200 / kelvin), without noise. Only the law itself comes this near.
data: {path: ../../docs/examples/reactions.csv, target: rate}
engine: {kind: tree}
expect: {rmse: {max: 1.0e-6}}

# Twelve series of unlike sizes, named by two columns, with no Sundays and with offers known ahead.
# Without the offers the MASE is 0.77.
data:
  path: ../../docs/examples/stores.csv
  target: sold
  time: date
  series: [store, item]
  steps: 12
  known_ahead: [offer]
engine: {kind: edge}
expect: {mase: {max: 0.42}, coverage: {min: 0.8, max: 0.96}}

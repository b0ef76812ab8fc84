data: {name: digits}
engine: {kind: edge, pool_size: 4}
expect: {accuracy: {min: 0.985}, log_loss: {max: 0.05}}

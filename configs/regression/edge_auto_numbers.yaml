data: {name: parking}
split: {end: 4000}
engine: {kind: edge, pool_size: 6}
expect: {r2: {min: 0.993}, coverage: {min: 0.86, max: 0.97}, interval_score: {max: 4.5}}

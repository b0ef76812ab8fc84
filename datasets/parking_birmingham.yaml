about: Occupancy of 30 real car parks in late 2016, in percent, without repeated rows
source: Daniel Stolfi, from Birmingham City Council and NCP; UCI, doi:10.24432/C51K5Z
licence: CC BY 4.0; UK Open Government Licence
data: {target: Occupancy}
directory: parking_birmingham
files:
  - name: dataset.csv
    sha256: f1e28b9c697769a1a05cd20148241b60b1a73fee4907611163efc6fd9d12770a
    zipped: true
    urls:
      - https://archive.ics.uci.edu/static/public/482/parking+birmingham.zip
      - https://archive.ics.uci.edu/ml/machine-learning-databases/00482/dataset.zip

about: A house's appliance energy use in Wh, every 10 minutes for 19,735 rows
source: Luis M. Candanedo, Véronique Feldheim and Dominique Deramaix; UCI, doi:10.24432/C5VC8G
licence: CC BY 4.0
data: {target: Appliances}
directory: appliances_energy
files:
  - name: energydata_complete.csv
    sha256: 2820bf712ad0275cb18b85a05250926100d8e65ebb9f4d2d016ca91ea152a25d
    urls:
      - https://archive.ics.uci.edu/ml/machine-learning-databases/00374/energydata_complete.csv
      - https://raw.githubusercontent.com/LuisM78/Appliances-energy-prediction-data/e3e4c27a4ae2b41b21f84b4c9ac2d822d3d0ace1/energydata_complete.csv

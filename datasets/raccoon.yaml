about: Daily nitrate at North Raccoon River gauge 05482300 in Iowa, 2016-19. Not the Sangamon
source: U.S. Geological Survey, doi:10.5066/F7P55KJN; extracted for Gorski and Zimmer (2021)
licence: U.S. public domain
data: {target: nitrate, time: date}
directory: raccoon_nitrate
files:
  - name: 05482300.csv
    sha256: 92ec173435969d48594af8dd65686cd3792eec1f7d572db519856dc035f6a3d2
    urls:
      - https://raw.githubusercontent.com/galengorski/c-Q_HESS_paper/f1546a81c50f4876edd173dcb4fc0eac18c90d28/Data/L0/05482300.csv

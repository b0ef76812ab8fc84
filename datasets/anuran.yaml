about: 7,195 frog calls of 10 species, cut from 60 recordings
source: Juan Colonna, Eduardo Nakamura, Marco Cristo and Marcelo Gordo; UCI, doi:10.24432/C5CC9H
licence: CC BY 4.0
data: {target: Species, task: classification}
never_features: [RecordID, Family, Genus]  # each gives away the species
directory: anuran
files:
  - name: Frogs_MFCCs.csv
    sha256: 8b161e8d8535b871043cce7ecb7a3496e4b8baef377f1fe9bd4bc91b6effca38
    zipped: true
    urls:
      - https://archive.ics.uci.edu/static/public/406/anuran+calls+mfccs.zip
      - https://archive.ics.uci.edu/ml/machine-learning-databases/00406/Anuran%20Calls%20(MFCCs).zip

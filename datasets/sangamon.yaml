about: Sangamon River nitrate at Monticello in 2021-22, with gaps. Not the paper's 1970-72 series
source: The CINet project; Goodwell et al. (2026), doi:10.5281/zenodo.18927467
licence: Unknown
data: {target: nitrate, time: time}
directory: sangamon_monticello
files:
  - name: RiverineChemData_Monticello.csv
    sha256: 7d2fa5a93691d395efa02a0e526c04d85d247c242f1443b592038526e55a100f
    urls:
      - https://raw.githubusercontent.com/cinet-cluster/CZ_ProcessesDriversPredictability/c8c0858964fc383460c30fd09ca4547c30f82de1/DATA/River/RiverineChemData_Monticello.csv
  - name: RL_2022_add.csv
    sha256: 90bf3f0a3c07144b0473e8e203bcca4da382f3fb35568e4c57ba3e638a2c8f78
    urls:
      - https://raw.githubusercontent.com/cinet-cluster/CZ_ProcessesDriversPredictability/c8c0858964fc383460c30fd09ca4547c30f82de1/DATA/River/RL_2022_add.csv

about: The intensity of a chaotic laser, 1,000 values and the next 9,093
source: Series A of the Santa Fe competition (Weigend and Gershenfeld)
licence: None stated
data: {target: intensity}
directory: santafe_laser
files:
  - name: A.dat
    sha256: 01cdac6311bfb4d283c2ff9634a44c96ae1fa5c852fc62415fafbf5ea012327a
    by_values: true
    urls:
      - https://web.archive.org/web/20160424015114id_/http://www-psych.stanford.edu/~andreas/Time-Series/SantaFe/A.dat
  - name: A.cont
    sha256: 87bd6c38a244dfa3b8925f01ace5890dfd7e5e0b106513c3f19993829a4468e8
    by_values: true
    urls:
      - https://web.archive.org/web/20160424015114id_/http://www-psych.stanford.edu/~andreas/Time-Series/SantaFe/A.cont

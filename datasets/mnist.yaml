about: 70,000 handwritten digits of 28 x 28 pixels
source: Yann LeCun, Corinna Cortes and Christopher J. C. Burges, from NIST data
licence: CC BY-SA 3.0
data: {target: digit, task: classification, image: [28, 28]}
directory: mnist
files:
  - name: train-images-idx3-ubyte.gz
    sha256: 440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609
    urls:
      - https://ossci-datasets.s3.amazonaws.com/mnist/train-images-idx3-ubyte.gz
      - https://storage.googleapis.com/cvdf-datasets/mnist/train-images-idx3-ubyte.gz
  - name: train-labels-idx1-ubyte.gz
    sha256: 3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c
    urls:
      - https://ossci-datasets.s3.amazonaws.com/mnist/train-labels-idx1-ubyte.gz
      - https://storage.googleapis.com/cvdf-datasets/mnist/train-labels-idx1-ubyte.gz
  - name: t10k-images-idx3-ubyte.gz
    sha256: 8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6
    urls:
      - https://ossci-datasets.s3.amazonaws.com/mnist/t10k-images-idx3-ubyte.gz
      - https://storage.googleapis.com/cvdf-datasets/mnist/t10k-images-idx3-ubyte.gz
  - name: t10k-labels-idx1-ubyte.gz
    sha256: f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6
    urls:
      - https://ossci-datasets.s3.amazonaws.com/mnist/t10k-labels-idx1-ubyte.gz
      - https://storage.googleapis.com/cvdf-datasets/mnist/t10k-labels-idx1-ubyte.gz

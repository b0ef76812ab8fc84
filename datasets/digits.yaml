about: 1,797 handwritten digits of 8 x 8 pixels
source: E. Alpaydin and C. Kaynak; UCI, as scikit-learn ships it
licence: CC BY 4.0
data: {target: digit, task: classification, image: [8, 8]}

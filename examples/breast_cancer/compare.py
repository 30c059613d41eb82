"""Score exported models on test.csv. Each model's file records its columns, scaling and class names."""

import sys

import numpy as np
import pandas as pd

import fedort

test = pd.read_csv("test.csv")
for path in sys.argv[1:]:
    predict = fedort.Predictor(path)
    right = np.take(predict.classes, predict(test).argmax(axis=1)) == test["diagnosis"]
    print(f"{path}: {right.sum()} of {len(test)} right")

"""Estimators that misbehave, for specs to name."""

import ctypes
import os
import time

from sklearn.linear_model import LogisticRegression


class Blocks(LogisticRegression):
    def fit(self, X, y):
        ctypes.PyDLL(None).sleep(60)  # native code that holds the GIL


class Dies(LogisticRegression):
    def fit(self, X, y):
        os._exit(3)


class Raises(LogisticRegression):
    def fit(self, X, y):
        raise ValueError("the flux is unbalanced")


class Slow(LogisticRegression):
    def fit(self, X, y):
        with open(os.environ["FIT_LOG"], "a") as log:  # noqa: PTH123
            print(os.getppid(), file=log)
        time.sleep(0.2)
        return super().fit(X, y)

"""Fits a support vector machine to scikit-learn's digits, and prints its accuracy on a part that it has not seen."""

import sys

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

kernel, degree, penalty, seed = sys.argv[1:]
images, labels = load_digits(return_X_y=True)
train_images, test_images, train_labels, test_labels = train_test_split(images, labels, random_state=int(seed))
model = SVC(kernel=kernel, degree=int(degree), C=float(penalty)).fit(train_images, train_labels)
print("accuracy", model.score(test_images, test_labels))

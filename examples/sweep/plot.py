"""Plots the accuracy of each configuration against C, as the mean over the seeds."""

import sys

import pandas as pd

table, picture = sys.argv[1:]
results = pd.read_csv(table).query("verdict == 'pass'")
means = results.pivot_table(index="C", columns="cfg", values="accuracy")
means.plot(logx=True, marker="o", ylabel="accuracy").figure.savefig(picture)

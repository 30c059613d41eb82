"""Split the Wisconsin breast-cancer table among three hospitals, each with a different file format.

The data is by W. H. Wolberg, W. N. Street and O. L. Mangasarian, and comes with scikit-learn. This writes
sites/ and test.csv into the current folder.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer

source = load_breast_cancer(as_frame=True)
table = source.data.assign(diagnosis=source.target_names[source.target])
table = table.iloc[np.random.default_rng(0).permutation(len(table))]
test, train = table[:114], table[114:]

# The south is a screening clinic and sees only benign cases, so the other two see more malignant ones.
south = train[train["diagnosis"] == "benign"][:100]
north, west = train.drop(south.index)[:200], train.drop(south.index)[200:]

Path("sites").mkdir(exist_ok=True)
test.to_csv("test.csv", index=False)

# pandas, which writes its index as an unnamed column.
north.to_csv("sites/north.csv")

# A German spreadsheet: a title, a column of its own, semicolons and decimal commas, in Windows-1252.
text = south.assign(Ärztin="Dr. Weiß").to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
Path("sites/south.csv").write_bytes(f"Klinik Süd, Export\r\n\r\n{text}".encode("cp1252"))

# A workbook with a title, the columns in another order, and capitals.
west = west.iloc[:, ::-1].assign(diagnosis=west["diagnosis"].str.upper()).rename(columns=str.title)
with pd.ExcelWriter("sites/west.xlsx") as book:
    west.to_excel(book, sheet_name="Biopsies", index=False, startrow=2)
    book.sheets["Biopsies"]["A1"] = "West General, pathology"

"""CSV with tabs between the fields."""

from .csv import Csv


class Tsv(Csv):
    endings = (".tsv",)
    usual_delimiter = "\t"

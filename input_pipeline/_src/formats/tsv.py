"""CSV with tabs between the fields."""

from .csv import Csv


class Tsv(Csv):
    """A CSV file whose delimiter is a tab, unless its header shows another."""

    endings = (".tsv",)
    usual_delimiter = "\t"

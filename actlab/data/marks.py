"""The marks that part a CSV file's cells, and a number's decimals, by the names that a config gives them."""

SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}

"""From YAML, arguments and variables to the few values that each stage needs."""

"""Process groups, and the ways in which ranks check on each other."""

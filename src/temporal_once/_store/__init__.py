"""All SQL. The store writes what the rules decided, and no more."""

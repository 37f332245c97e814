"""Tables, migrations and shared commits. The store writes what the rules decided, and no more."""

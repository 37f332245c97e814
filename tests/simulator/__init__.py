"""The real guard, rules and `execute`, under seeded faults on a virtual clock."""
